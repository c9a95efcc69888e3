"""Prior knowledge calibration (section 3.4 of the paper), and selection of the top probes."""

import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ..config import Settings
from ..lexicon.colors import get_basic_color
from ..types.probe import UNNAMED_AREA, Confounder, Probe
from ..utils.hashing import derive_seed, hash_json
from .candidates import ProbeCandidate, ProbeContext
from .helpers.base import Helper, RationalityQuery
from .names import get_prompt_name
from .zero_shot import compute_name_probabilities

SPARE_CONFOUNDERS = 3  # Rated in addition to K, to replace implausible ones.
_MIN_RATIONALITY = 0.35  # Relative to the answer's rating.
_MAX_CONTEXT_PROBABILITY = 0.7  # Of the answer, by CLIP on the masked image.
_MIN_LABEL_CONFIDENCE = 0.9
# The similarities of an unrelated pair and of a closely related pair.
_CLIP_RANGE, _SENTENCE_RANGE = (0.12, 0.32), (0.0, 0.6)
# These colors are answers far more often than confounders, so as a listed option each would
# reveal the answer. Multiple-choice probes with these answers are subsampled at these rates.
_SAMPLING_RATES = {"black": 0.2, "white": 0.4, "gray": 0.5}


def calibrate_candidates(
    candidates: Sequence[ProbeCandidate], helper: Helper, settings: Settings
) -> list[Probe]:
    """Select the confounders of all `candidates` and score them, in one call to `helper`."""
    count = settings.confounders
    if not settings.calibrate or not candidates:
        return [_create_probe(c, dict.fromkeys(c.confounders[:count])) for c in candidates]
    queries = []
    for c in candidates:
        # A rejected candidate is scored for the record, but its confounders are not improved.
        spare_count = SPARE_CONFOUNDERS if settings.refine and not c.rejection_reason else 0
        options = c.confounders[: count + spare_count] + ((c.answer,) if settings.refine else ())
        queries.append(RationalityQuery(c.kind, c.description, c.context.name, options))
    score = _score_refined if settings.refine else _score_as_in_paper
    return [
        score(c, dict(zip(query.options, ratings, strict=True)), count)
        for c, query, ratings in zip(candidates, queries, helper.rate_options(queries), strict=True)
    ]


def compute_relevance(context: ProbeContext) -> float:
    """Return the paper's u: the similarity of the object of `context` to the scene description."""
    description = context.embedder.embed_texts([context.scene.description])[0]
    return float(context.object_embedding @ description)


def _score_as_in_paper(candidate: ProbeCandidate, ratings: dict[str, float], count: int) -> Probe:
    probe = _create_probe(candidate, {t: round(ratings[t], 3) for t in list(ratings)[:count]})
    return _add_filter_score(probe, compute_relevance(candidate.context))


def _score_refined(candidate: ProbeCandidate, ratings: dict[str, float], count: int) -> Probe:
    # Helpers differ in their bias toward "yes", so the answer's rating sets the scale.
    scale, context = max(ratings.pop(candidate.answer), 0.01), candidate.context
    rationality = {text: min(1.0, rating / scale) for text, rating in ratings.items()}
    selected = sorted(rationality, key=lambda t: -min(rationality[t], _MIN_RATIONALITY))[:count]
    probe = _create_probe(candidate, {text: round(rationality[text], 3) for text in selected})

    implausible = [text for text in selected if rationality[text] < _MIN_RATIONALITY]
    warnings = [f"“{text}” is an unlikely option here." for text in implausible]
    if not probe.rejection_reason and len(implausible) == count:
        reason = "The context gives the answer away: no other option is plausible."
        probe = replace(probe, rejection_reason=reason)
    if probe.kind == "shape" and (vector := context.masked_embedding) is not None:
        probabilities = compute_name_probabilities(context.embedder, vector, probe.options)
        if probabilities[probe.answer] > _MAX_CONTEXT_PROBABILITY:
            warnings.append("The rest of the picture hints at the answer.")

    low, high = _CLIP_RANGE if context.embedder.supports_images else _SENTENCE_RANGE
    relevance = min(1.0, max(0.0, (compute_relevance(context) - low) / (high - low)))
    return _add_filter_score(replace(probe, warnings=(*probe.warnings, *warnings)), relevance)


def _add_filter_score(probe: Probe, relevance: float) -> Probe:
    rationality = fmean(confounder.rationality or 0.0 for confounder in probe.confounders)
    filter_score = (relevance + rationality) / 2
    return replace(probe, relevance=round(relevance, 3), filter_score=round(filter_score, 3))


def _create_probe(candidate: ProbeCandidate, rationality: dict[str, float | None]) -> Probe:
    context, item, warnings = candidate.context, candidate.context.photo_object, candidate.warnings
    is_uncertain = item and (item.confidence < _MIN_LABEL_CONFIDENCE or item.source == "region")
    if is_uncertain and context.is_named:
        warnings += (f"Check that the object is named rightly as “{context.name}”.",)
    prompt_name = ""
    if item and candidate.kind == "color":
        prompt_name = get_prompt_name(item.name.lower(), get_basic_color(candidate.answer) or "")
    return Probe(
        id=hash_json(context.scene.photo_id, context.id, candidate.kind),
        photo_id=context.scene.photo_id,
        object_id=context.id,
        kind=candidate.kind,
        view=context.get_view(candidate.kind),
        answer=candidate.answer,
        confounders=tuple(Confounder(text, value) for text, value in rationality.items()),
        rejection_reason=candidate.rejection_reason,
        warnings=warnings,
        prompt_name=prompt_name,
        needs_unique_name=candidate.needs_unique_name,
    )


def select_probes(probes: Sequence[Probe], settings: Settings) -> list[Probe]:
    """Set `kept` and `reason` on one photo's `probes`, keeping the top N of `settings`.

    A probe that the user included counts toward N, and is kept even beyond N.
    """
    limit = settings.probes_per_photo
    included_count = sum(p.decision == "include" for p in probes if p.kind in settings.kinds)

    def get_sort_key(probe: Probe) -> tuple[bool, float, int]:
        score = probe.filter_score if settings.calibrate else None
        return _is_fallback(probe, settings), -(score or 0.0), derive_seed(settings.seed, probe.id)

    outcomes: dict[str, tuple[bool, str]] = {}
    ranked: list[Probe] = []
    for probe in sorted(probes, key=get_sort_key):
        if probe.kind not in settings.kinds:
            outcomes[probe.id] = False, f"This audit asks no {probe.kind} probes."
        elif probe.decision is not None:
            kept = probe.decision == "include"
            outcomes[probe.id] = kept, "Included by the user." if kept else "Excluded by the user."
        elif (reason := probe.rejection_reason or probe.conflict) and settings.refine:
            outcomes[probe.id] = False, reason
        elif _is_fallback(probe, settings) and (ranked or included_count):
            reason = f"Most {probe.answer} answers are left out, or the option would be a safe bet."
            if probe.prompt_name == UNNAMED_AREA:
                reason = "An unnamed area is asked about only if the photo has no other probe."
            outcomes[probe.id] = False, reason
        else:
            ranked.append(probe)
    for rank, probe in enumerate(ranked, 1):
        reason = _describe_rank(rank, len(ranked), included_count, settings)
        outcomes[probe.id] = rank + included_count <= limit, reason
    return [replace(p, kept=outcomes[p.id][0], reason=outcomes[p.id][1]) for p in probes]


def _describe_rank(rank: int, ranked_count: int, included_count: int, settings: Settings) -> str:
    limit = settings.probes_per_photo
    if ranked_count + included_count <= limit:
        checks = "No check ruled it out" if settings.refine else "This method rules no probe out"
        return f"{checks}, and the photo is within its limit of {limit}, so no score was needed."
    order = "by filter score" if settings.calibrate else "in a random draw"
    included = f", counting {included_count} that the user included" if included_count else ""
    return f"Ranked {rank} of {ranked_count} {order}. The photo keeps its top {limit}{included}."


def _is_fallback(probe: Probe, settings: Settings) -> bool:
    """Return whether `probe` is dropped unless its photo has no other probe."""
    if probe.prompt_name == UNNAMED_AREA:
        return True
    is_subsampled = settings.refine and settings.probe_form == "choice" and probe.kind == "color"
    if not is_subsampled or probe.edited:
        return False
    rng = random.Random(derive_seed(settings.seed, "share", probe.id))
    return rng.random() >= _SAMPLING_RATES.get(probe.answer, 1)
