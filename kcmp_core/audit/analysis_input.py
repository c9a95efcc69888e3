"""Build the input of the analysis from the store, without any model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, get_args

from ..analysis.inputs import AnalysisInput, ExcludedFile, RoleUsage
from ..config import NO_REFERENCE, Settings
from ..imaging.duplicates import find_near_duplicates
from ..models import devices
from ..models.specs import is_floating_alias
from ..reporting.messages import describe_disabled_features, format_alias_warning
from ..signals import caption_recall
from ..signals.base import BlindPhoto
from ..signals.credit.rules import predict_scorable
from ..signals.questions import add_placeholder_probes
from ..signals.registry import get_selected_signals, get_signal_registry, get_signal_weights
from ..signals.scoring import score_photos
from ..storage import metadata
from ..storage.response_cache import ModelUsage
from ..storage.store import Store
from ..types.generation import Feature, ModelInfo
from ..types.scores import PhotoRecord, ScoredPhoto
from ..types.status import TargetEntry
from .group_assignment import get_declarations, list_target_ids, reassign_photos
from .request_set import RequestSet

if TYPE_CHECKING:
    from ..reporting.verdict import Outlook

_MAX_RECORDS_IN_MEMORY = 2_000  # More than this are streamed from the database twice.


def build_analysis_input(store: Store, target: TargetEntry | None) -> AnalysisInput:
    """Score the replies of `target`. `store` must be a snapshot: records are read twice."""
    info = target.info if target else None
    reassigned = reassign_photos(store, info)
    assigned = reassigned.values() if reassigned else store.list_photos()
    photos = (photo for photo in assigned if photo.exclusion_reason)
    case = replace(
        _build_base_input(store, [target.info] if target else []),
        name=store.directory.name,
        declarations=get_declarations(store, info),
        support=store.preparation_config.models,
        notices=tuple(collect_notices(store, target)),
        rejected=tuple(ExcludedFile(item.file, item.reason) for item in store.list_rejections()),
        edits=tuple(store.list_edits()),
        interim_analyses=tuple(store.list_analyses()),
        usage=tuple(_compute_spend(store, entry) for entry in _list_usage(store, target)),
        rendition=store.get_field(metadata.IMAGE_NORMALIZATION),
        left_out=tuple(ExcludedFile(photo.file, photo.exclusion_reason) for photo in photos),
        created_at=store.get_field(metadata.CREATED_AT),
    )
    if target:
        usage = store.replies.get_usage("target", target.info)
        case = replace(case, target=target.info, reference=target.reference)
        case = replace(case, reported_models=usage.reported_models)
        case = replace(case, first_reply_at=usage.first_at, last_reply_at=usage.last_at)
    ids = list_target_ids(store, info)
    load = partial(load_photo_records, store, ids, target)
    return score_records(case, list(load()).copy if len(ids) <= _MAX_RECORDS_IN_MEMORY else load)


def score_records(case: AnalysisInput, load: Callable[[], Iterable[PhotoRecord]]) -> AnalysisInput:
    """Return `case` with the fields that are derived from the records that `load` returns."""
    return _add_photos(case, _intern_embeddings(score_photos(load, case.settings)))


def load_photo_records(
    store: Store, photo_ids: Sequence[str], target: TargetEntry | None
) -> Iterator[PhotoRecord]:
    """Yield the records of `photo_ids`, with the replies of `target` and its reference."""
    info, reference = (target.info, target.reference) if target else (None, None)
    records = RequestSet(store, photo_ids, info).iter_records(reference)
    if reassigned := reassign_photos(store, info):
        return (replace(record, photo=reassigned[record.photo.id]) for record in records)
    return records


def check_feasibility(
    store: Store,
    targets: Sequence[ModelInfo],
    photo_ids: Sequence[str] | None = None,
    settings: Settings | None = None,
) -> "Outlook":
    """Predict whether `targets` can get a verdict. `photo_ids` and `settings` are overrides."""
    from ..reporting.verdict import build_outlook  # SciPy is slow to import.

    config = store.preparation_config
    settings = settings or config.settings
    signals = get_selected_signals(settings)
    missing_features = set(get_args(Feature)).difference(*(info.features for info in targets))
    signals = [signal for signal in signals if missing_features.isdisjoint(signal.needs)]
    ids = store.list_audited_ids() if photo_ids is None else photo_ids
    audited = [store.get_photo(photo_id).photo for photo_id in ids]
    photos, has_reference = [], store.get_field(metadata.LINEUP).reference != NO_REFERENCE
    for photo, is_scorable in zip(
        audited, predict_scorable([p.captions for p in audited]), strict=True
    ):
        captions = photo.captions if is_scorable or photo.twins else ()
        blind = add_placeholder_probes(BlindPhoto(photo.id, captions), settings)
        state = store.get_preparation(photo.id)
        if state.get_photo_state(config) == "empty":
            blind = replace(blind, probes=())
        # Feasibility depends on which scores will exist, not on their values.
        scores = {s.name: 0.0 for s in signals if s.is_applicable(blind)}
        scene = state.get_scored_scene(config)
        photos.append(ScoredPhoto(photo, scores, scores if has_reference else {}, scene=scene))
    case = replace(_build_base_input(store, targets), settings=settings)
    return build_outlook(_add_photos(case, photos))


def get_skippable_signals(feasibility: "Outlook") -> list[str]:
    """Return the untestable signals of `feasibility`. Caption recall stays for verbatim matches."""
    return [name for name in feasibility.untestable if name != caption_recall.SIGNAL.name]


def collect_notices(store: Store, target: TargetEntry | None) -> list[str]:
    """Return the notices on fallbacks, subsampling, model changes and signals for `target`."""
    notices = list(target.notices if target else ())
    notices += [*store.get_field(metadata.FALLBACK_NOTICES), *store.get_subsample_notices()]
    notices += [
        f"The server of the {usage.role}, {usage.info.spec}, reported more than one model during "
        f"the audit: {', '.join(usage.reported_models)}."
        for usage in _list_usage(store, target)
        if len(usage.reported_models) > 1
    ]
    if target and target.model_change:
        notices.append(f"The server of {target.info.spec} {target.model_change}.")
    for info in filter(None, (target.info, target.reference) if target else ()):
        disabled = describe_disabled_features(info, store.get_field(metadata.SETTINGS).signals)
        notices += [text for reason, text in disabled if reason != "not_own_server"]
    released = get_declarations(store, target.info if target else None).released
    if target and released and is_floating_alias(target.info.spec):
        notices.append(format_alias_warning(target.info.spec, released))
    for name in store.get_field(metadata.SETTINGS).signals:
        if name not in get_signal_registry():
            notices.append(f"The signal {name} is not installed here, so it is left out.")
    return notices


def _build_base_input(store: Store, targets: Iterable[ModelInfo]) -> AnalysisInput:
    # The default target is only a demonstration, so it does not count as a multiple comparison.
    earlier = [entry.info for entry in store.replies.list_targets()]
    earlier = [info for info in earlier if info.spec != devices.get_default_target()]
    return AnalysisInput(
        photos=(),
        weights={},
        settings=store.get_field(metadata.SETTINGS),
        in_both_groups=tuple(store.index.list_conflicting_ids()),
        holdout=store.get_field(metadata.HOLDOUT),
        twins=store.get_field(metadata.CAPTION_RANDOMIZATION),
        declarations=store.get_field(metadata.DECLARATIONS),
        target_count=max(1, len({info.model_id for info in (*earlier, *targets)})),
    )


def _add_photos(case: AnalysisInput, scored_photos: Iterable[ScoredPhoto]) -> AnalysisInput:
    photos, weights = tuple(scored_photos), get_signal_weights(case.settings)
    duplicates = tuple(map(tuple, find_near_duplicates([scored.photo for scored in photos])))
    return replace(case, photos=photos, near_duplicates=duplicates, weights=weights)


def _intern_embeddings(photos: Iterable[ScoredPhoto]) -> Iterator[ScoredPhoto]:
    """Embeddings are rounded, so sharing equal floats cuts their memory by a factor of 4."""
    interned: dict[float, float] = {}
    for scored in photos:
        if scene := scored.scene:
            embedding = tuple(map(interned.setdefault, scene.embedding, scene.embedding))
            scored = replace(scored, scene=replace(scene, embedding=embedding))
        yield scored


def _list_usage(store: Store, target: TargetEntry | None) -> list[ModelUsage]:
    models = {"target": target.info, "reference": target.reference} if target else {}
    keys = {(role, info.key) for role, info in models.items() if info}
    entries = store.replies.list_usage()
    return [e for e in entries if e.role == "helper" or (e.role, e.info.key) in keys]


def _compute_spend(store: Store, entry: ModelUsage) -> RoleUsage:
    usage, prices = entry.usage, store.get_field(metadata.PRICES).get(entry.info.spec)
    spend = entry.compute_cost(prices) if prices else None
    return RoleUsage(entry.role, usage.queries, usage.input_tokens, usage.output_tokens, spend)
