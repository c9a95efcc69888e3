"""The questions of an audit's photos, their order, and their stored replies."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import get_args

from ..config import Settings
from ..parsing.answers import is_free_request
from ..probes.names import normalize_object_names
from ..signals.base import BlindPhoto
from ..signals.prompts import adapt_settings
from ..signals.questions import build_variant_questions
from ..storage.metadata import IMAGE_NORMALIZATION, RECALL_TOKEN_LIMITS, SKIPPED_SIGNALS
from ..storage.preparation_state import PreparationConfig
from ..storage.store import Store
from ..types.generation import Exchange, ModelInfo, Question
from ..types.photo import Group, Photo
from ..types.scores import PhotoRecord
from ..utils.hashing import hash_json
from .group_assignment import list_target_ids


class RequestSet:
    """The questions for `target`. `config` and `skipped_signals` override the stored values."""

    def __init__(
        self,
        store: Store,
        photo_ids: Sequence[str],
        target: ModelInfo | None,
        config: PreparationConfig | None = None,
        skipped_signals: Collection[str] | None = None,
    ) -> None:
        self._store, self._photo_ids, self._target = store, photo_ids, target
        self._config = config or store.preparation_config
        self._normalization = store.get_field(IMAGE_NORMALIZATION)
        if skipped_signals is None:
            skipped_signals = store.get_field(SKIPPED_SIGNALS)
        self._skipped_signals = set(skipped_signals)

    def iter_records(self, reference: ModelInfo | None) -> Iterator[PhotoRecord]:
        """Yield each photo's record, with the exchanges of the target and of `reference`."""
        limits = self._store.get_field(RECALL_TOKEN_LIMITS)
        for record, questions in self._iter_photos():
            shared = filter_answerable(reference, questions) if reference else []
            shared = self._apply_token_limit(shared, reference, limits)
            questions = self._apply_token_limit(questions, self._target, limits)
            record = replace(record, target=tuple(self._iter_exchanges(self._target, questions)))
            yield replace(record, reference=tuple(self._iter_exchanges(reference, shared)))

    def iter_pending(self, model: ModelInfo | None) -> Iterator[Question]:
        """Yield the questions that `model` has not answered; all of them if it is None."""
        limits = self._store.get_field(RECALL_TOKEN_LIMITS)
        for record, questions in self._iter_photos():
            answerable = filter_answerable(model, questions) if model else questions
            # `model` was opened before this photo was read, and the photo may have changed since.
            if model and model.is_remote and not model.is_own_server:
                is_private = has_private_text(record.photo)
                answerable = [q for q in answerable if not (q.prefill and is_private)]
            answerable = self._apply_token_limit(answerable, model, limits)
            pending = self._store.replies.filter_unanswered(model, answerable)
            yield from filter(self.is_required, pending)

    def is_required(self, question: Question) -> bool:
        """Return whether `question` belongs to a signal that is not skipped."""
        return not self._skipped_signals.issuperset(question.signals)

    def _apply_token_limit(
        self, questions: list[Question], model: ModelInfo | None, limits: Mapping[str, int]
    ) -> list[Question]:
        """Give the caption requests among `questions` the limit of `model` in `limits`."""
        settings = self._config.settings
        if not (model and model.key in limits and settings.adapt_tokens):
            return questions
        return [
            replace(question, sampling=replace(question.sampling, max_tokens=limits[model.key]))
            if is_recall_question(question, settings)
            else question
            for question in questions
        ]

    def _iter_photos(self) -> Iterator[tuple[PhotoRecord, list[Question]]]:
        stored_photos = filter(None, map(self._store.find_photo, self._photo_ids))
        return (self._load_photo(stored.photo) for stored in stored_photos)

    def _load_photo(self, photo: Photo) -> tuple[PhotoRecord, list[Question]]:
        config, state = self._config, self._store.get_preparation(photo.id)
        objects = tuple(normalize_object_names(state.objects))
        record = PhotoRecord(photo, None, objects, tuple(state.get_current_probes(config)))
        is_prepared = state.is_prepared(config)
        if not (is_prepared or state.error):
            return record, []
        record = replace(record, scene=state.get_scored_scene(config))
        blind = BlindPhoto.from_record(record)
        if not is_prepared:  # A failed photo still gets the questions that need no probes.
            blind = replace(blind, scene=state.get_current_scene(config, "scene"), probes=())
        flags = (target.open_weights, target.supports_prefill) if (target := self._target) else ()
        questions = build_variant_questions(blind, photo.twins, config.settings, *flags)
        if size := self._normalization:
            questions = [replace(q, view=replace(q.view, normalization=size)) for q in questions]
        return record, questions

    def _iter_exchanges(self, model: ModelInfo | None, batch: list[Question]) -> Iterator[Exchange]:
        for item in self._store.replies.get_exchanges(model, batch):
            if self.is_required(item.question) or (item.reply and not item.reply.failure):
                yield item


def is_recall_question(question: Question, settings: Settings) -> bool:
    """Return whether `question` is one of the caption requests of `settings`."""
    return is_free_request(question) and question.prompt in settings.recall_prompts


def adapt_audit_settings(store: Store, settings: Settings) -> Settings:
    """Fit `settings` to the captions in `store`, unless a target has replied to its questions."""
    if store.has_target_replies():
        return settings
    photos = (photo for photo in store.list_photos() if not photo.exclusion_reason)
    return adapt_settings(settings, [text for p in photos for text in (*p.captions, *p.twins)])


def filter_answerable(model: ModelInfo, questions: Iterable[Question]) -> list[Question]:
    """Drop the `questions` that need a feature which `model` lacks. They hold captions."""
    return [
        question
        for question in questions
        if (model.open_weights or not question.openings)
        and (model.supports_prefill or not question.prefill)
    ]


def has_private_text(photo: Photo) -> bool:
    """Return whether `photo` has twins, or a caption that is not known to be public."""
    has_past_date = bool(photo.published) and photo.published <= date.today().isoformat()
    return bool(photo.twins or (photo.captions and (photo.is_private or not has_past_date)))


def is_complete(store: Store, target: ModelInfo, reference: ModelInfo | None = None) -> bool:
    """Return whether no audited photo awaits preparation, `target` or `reference`."""
    ids, index = list_target_ids(store, target), store.index
    unprepared = {*index.list_photo_ids(state="new"), *index.list_photo_ids(state="stale")}
    requests = RequestSet(store, ids, target)
    pending = (any(requests.iter_pending(model)) for model in (target, reference) if model)
    is_prepared = store.preparation_config.settings.is_scan or unprepared.isdisjoint(ids)
    return is_prepared and not any(pending)


def sort_groups_by_hash(store: Store) -> dict[Group, list[str]]:
    """Return each group's photo ids in the order of their pixel hashes, which nobody can choose.

    Every shoot appears once before any appears twice, since a shoot is one cluster in the test.
    """
    groups: dict[Group, list[tuple[int, str]]] = {group: [] for group in get_args(Group)}
    shoot_sizes: Counter[str] = Counter()
    photos = (photo for photo in store.list_photos() if not photo.exclusion_reason)
    for photo in sorted(photos, key=lambda photo: photo.id):
        groups[photo.group].append((shoot_sizes[photo.shoot or photo.id], photo.id))
        shoot_sizes[photo.shoot or photo.id] += 1
    return {group: [photo_id for _, photo_id in sorted(keys)] for group, keys in groups.items()}


def interleave_groups(store: Store, photo_ids: Collection[str] | None = None) -> list[str]:
    """Order `photo_ids`, by default the audited ones, so that model drift hits the groups alike."""
    selected = set(store.list_audited_ids() if photo_ids is None else photo_ids)
    for photo_id in photo_ids or ():
        store.get_photo(photo_id)  # Raises for an unknown id.
    keys = []
    for group_ids in sort_groups_by_hash(store).values():
        ids = [photo_id for photo_id in group_ids if photo_id in selected]
        keys += [((rank + 0.5) / len(ids), hash_json(i), i) for rank, i in enumerate(ids)]
    return [photo_id for *_, photo_id in sorted(keys)]
