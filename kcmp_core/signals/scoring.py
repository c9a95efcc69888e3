"""Score each photo on each signal from its stored replies. No model is queried."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean

from ..config import Settings
from ..parsing.answers import get_answered_texts, is_free_request, parse_exchange
from ..types.generation import Exchange, Outcome
from ..types.photo import Photo
from ..types.scores import PhotoRecord, ScoredPhoto, ScoredProbe
from .base import Answers, BlindPhoto, Score
from .credit.corpus import CorpusStatistics
from .credit.rules import FULL_CREDIT, Credit, build_credit
from .credit.terms import find_plausible_prefixes
from .matching.replies import ReplyIndex, find_fact_matches
from .questions import build_photo_questions
from .registry import filter_signals_by_requirement, get_selected_signals
from .verbatim import find_verbatim_matches

type _CorpusGetter = Callable[[str], CorpusStatistics]  # By signal name.
type _CreditGetter = Callable[[str], Credit]
type _MeanGetter = Callable[[str, bool], float]  # By signal name, and whether of the reference.


def score_photos(
    records: Callable[[], Iterable[PhotoRecord]], settings: Settings
) -> Iterator[ScoredPhoto]:
    """Score `records()` under `settings`. It is called again if a signal needs term frequencies."""

    @cache
    def build_corpora() -> Mapping[str, CorpusStatistics]:
        corpora: dict[str, CorpusStatistics] = defaultdict(CorpusStatistics)
        for record in records():
            captions = (*record.photo.captions, *record.photo.twins)
            for name in settings.signals:
                target, reference = _get_signal_texts(record, name)
                corpora[name].add_photo(captions, target, reference, _get_cluster(record.photo))
        return corpora

    def get_corpus(name: str) -> CorpusStatistics:
        return build_corpora()[name]

    @cache
    def compute_pooled_mean(name: str, is_reference: bool) -> float:
        one_signal = settings.model_copy(update={"signals": (name,)})
        scores: list[Score] = []
        for record in records():
            get_credit = cache(partial(_build_photo_credit, record, get_corpus))
            for variant in _split_caption_variants(record, settings):
                answered = _use_reference_as_target(variant) if is_reference else variant
                scores += dict(_iter_scores(answered, one_signal, get_corpus, get_credit)).values()
        return fmean([score.value for score in scores], [score.sample_size for score in scores])

    get_reply_index = cache(lambda: ReplyIndex(records()))
    for record in records():
        get_credit = cache(partial(_build_photo_credit, record, get_corpus))
        published, *decoys = (
            _score_photo(variant, settings, get_corpus, get_credit, compute_pooled_mean)
            for variant in _split_caption_variants(record, settings)
        )
        yield replace(
            published,
            photo=record.photo,
            outcomes=dict(_count_outcomes(record.target)),
            recall_count=_count_recall_replies(record.target),
            pending_count=sum(e.reply is None for e in (*record.target, *record.reference)),
            verbatim_matches=find_verbatim_matches(record),
            fact_matches=find_fact_matches(record, get_reply_index),
            twins=tuple(decoys),
        )


def _build_photo_credit(record: PhotoRecord, get_corpus: _CorpusGetter, signal_name: str) -> Credit:
    if record.photo.twins:  # Knowledge and style favor a random variant no more than the others.
        return FULL_CREDIT
    target, baseline = _get_signal_texts(record, signal_name)
    if scene := record.scene:
        baseline += [scene.description, *(name for name, _ in scene.detections)]
    captions = (
        record.photo.captions if filter_signals_by_requirement("captions", [signal_name]) else ()
    )
    plausible = find_plausible_prefixes(_filter_exchanges(record.reference, signal_name))
    corpus, cluster = get_corpus(signal_name), _get_cluster(record.photo)
    return build_credit(corpus, captions, target, baseline, cluster, plausible)


def _get_cluster(photo: Photo) -> str:
    return photo.shoot or photo.id


def _get_signal_texts(record: PhotoRecord, signal_name: str) -> tuple[list[str], list[str]]:
    """Return the answered texts of the target and of the reference, for `signal_name`."""
    target, reference = (
        _filter_exchanges(e, signal_name) for e in (record.target, record.reference)
    )
    return get_answered_texts(target), get_answered_texts(reference)


def _split_caption_variants(record: PhotoRecord, settings: Settings) -> Iterator[PhotoRecord]:
    """Yield `record` as if each variant were its only caption, the published one first."""
    if not record.photo.twins:
        yield record
        return
    for caption in (*record.photo.captions, *record.photo.twins):
        variant = replace(record, photo=replace(record.photo, captions=(caption,), twins=()))
        blind_photo = BlindPhoto.from_record(variant)
        questions = build_photo_questions(blind_photo, settings, open_weights=True, prefill=True)
        texts = {((), ""), *((question.openings, question.prefill) for question in questions)}
        target, reference = (
            tuple(e for e in exchanges if (e.question.openings, e.question.prefill) in texts)
            for exchanges in (record.target, record.reference)
        )
        yield replace(variant, target=target, reference=reference)


def _use_reference_as_target(record: PhotoRecord) -> PhotoRecord:
    return replace(record, target=record.reference, reference=())


def _score_photo(
    record: PhotoRecord,
    settings: Settings,
    get_corpus: _CorpusGetter,
    get_credit: _CreditGetter,
    get_mean: _MeanGetter,
) -> ScoredPhoto:
    def get_value(name: str, score: Score, is_reference: bool) -> float:
        if not score.sample_size:
            return score.value
        return (score.value - get_mean(name, is_reference)) * math.sqrt(score.sample_size)

    target = dict(_iter_scores(record, settings, get_corpus, get_credit))
    reference_as_target = _use_reference_as_target(record)
    reference = dict(_iter_scores(reference_as_target, settings, get_corpus, get_credit))
    accuracies, reference_accuracies = (
        {key: accuracy for score in scores.values() for key, accuracy in score.probes.items()}
        for scores in (target, reference)
    )
    covariates = {code: value for score in target.values() for code, value in score.ease.items()}
    # A reference that answers less scores lower, which would be mistaken for a hard photo.
    if outcomes := _count_outcomes(record.reference):
        covariates["reference_nonresponse_rate"] = (
            1 - (outcomes["answered"] + outcomes["truncated"]) / outcomes.total()
        )
    return ScoredPhoto(
        photo=record.photo,
        scores={name: get_value(name, score, False) for name, score in target.items()},
        reference_scores={name: get_value(name, score, True) for name, score in reference.items()},
        probes=tuple(
            ScoredProbe(
                probe,
                accuracies.get(probe.id),
                reference_accuracies.get(probe.id),
                next((item.name for item in record.objects if item.id == probe.object_id), ""),
            )
            for probe in record.probes
        ),
        recalls=tuple(score.recall for score in target.values() if score.recall),
        scene=record.scene,
        covariates=covariates,
    )


def _iter_scores(
    record: PhotoRecord, settings: Settings, get_corpus: _CorpusGetter, get_credit: _CreditGetter
) -> Iterator[tuple[str, Score]]:
    photo = BlindPhoto.from_record(record)
    for signal in get_selected_signals(settings):
        name = signal.name
        target, reference = (_filter_exchanges(e, name) for e in (record.target, record.reference))
        if signal.is_applicable(photo) and any(e.reply and not e.reply.failure for e in target):
            getters = partial(get_corpus, name), partial(get_credit, name)
            answers = Answers(photo, settings, target, reference, *getters)
            if (score := signal.score(answers)) is not None:
                yield name, score if isinstance(score, Score) else Score(float(score))


def _count_outcomes(exchanges: Sequence[Exchange]) -> Counter[Outcome]:
    """A prefilled reply can hardly be a refusal, so it counts only if its request failed."""
    counted = (e for e in exchanges if not e.question.prefill or (e.reply and e.reply.failure))
    return Counter(answer.outcome for answer in map(parse_exchange, counted) if answer)


def _count_recall_replies(exchanges: Sequence[Exchange]) -> int:
    outcomes = _count_outcomes([e for e in exchanges if is_free_request(e.question)])
    return outcomes["answered"] + outcomes["truncated"]


def _filter_exchanges(exchanges: Sequence[Exchange], signal_name: str) -> tuple[Exchange, ...]:
    return tuple(exchange for exchange in exchanges if signal_name in exchange.question.signals)
