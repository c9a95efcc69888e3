"""The lab's scores.json: each method's score for each photo, and the metrics derived from them."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..analysis.inputs import AnalysisInput
from ..analysis.verdict import compute_fast_verdict
from ..signals.registry import filter_signals_by_requirement
from ..signals.scoring import score_photos
from ..types.generation import Feature
from ..types.photo import Photo
from ..types.scores import PhotoRecord
from ..utils.hashing import derive_seed
from .metrics import Scores, combine_signals, evaluate_scores
from .training import BASE_MODEL, TRAINED_CAPTION_COUNT, TrainingRegime

_SUBSAMPLE_GROUP_SIZE, _SUBSAMPLE_COUNT = 20, 200
_DIGITS = 6
_OPTIONAL_FEATURES: tuple[Feature, ...] = ("probabilities", "prefill")


@dataclass(frozen=True)
class CheckpointResult:
    """The audits of one checkpoint, under the default and the paper presets."""

    default: AnalysisInput
    records: Sequence[PhotoRecord]
    paper: AnalysisInput | None
    baselines: Mapping[str, Scores]

    @cached_property
    def text_only(self) -> AnalysisInput:
        """The default audit as a hosted API allows it: without probabilities and prefill."""
        return self.score_without(*_OPTIONAL_FEATURES)

    def score_without(self, *features: Feature) -> AnalysisInput:
        """Return the default audit without the signals that need one of `features`."""
        settings = self.default.settings
        settings = settings.changed(signals=select_text_signals(settings.signals, features))
        return _score_records(replace(self.default, settings=settings), [*self.records])


def select_text_signals(
    signals: Sequence[str], features: Sequence[Feature] = _OPTIONAL_FEATURES
) -> list[str]:
    """Return the `signals` that need none of `features`."""
    excluded = {name for f in features for name in filter_signals_by_requirement(f, signals)}
    return [name for name in signals if name not in excluded]


def build_summary(
    checkpoints: Mapping[int, CheckpointResult],
    split: Sequence[Photo],
    regime: TrainingRegime,
    seed: int,
) -> dict[str, Any]:
    """Return the JSON for `checkpoints`, by epoch. It holds no image or caption of `split`."""
    base, base_records = checkpoints[0].default, checkpoints[0].records
    paper_photos = checkpoints[0].paper.photos if checkpoints[0].paper else ()
    paper_queries = sum(sum(scored.outcomes.values()) for scored in paper_photos)
    questions = [exchange.question for record in base_records for exchange in record.target]
    text_queries = sum(not (question.openings or question.prefill) for question in questions)
    aucs, intervals, tprs, verdicts, rates, signals, scores = {}, {}, {}, {}, {}, {}, {}
    for number, checkpoint in checkpoints.items():
        epoch, verdict = str(number), compute_fast_verdict(checkpoint.text_only)
        scores[epoch] = _score_methods(checkpoint, split)
        metrics = {name: evaluate_scores(values, split) for name, values in scores[epoch].items()}
        aucs[epoch] = _round_values({name: m.auc if m else None for name, m in metrics.items()})
        intervals[epoch] = {
            name: [round(m.auc_low, _DIGITS), round(m.auc_high, _DIGITS)]
            for name, m in metrics.items()
            if m
        }
        tprs[epoch] = {name: _round_values(m.serialize_tprs()) for name, m in metrics.items() if m}
        verdicts[epoch] = {"finding": verdict.finding, "p_value": verdict.p_value}
        rates[epoch] = _estimate_evidence_rate(checkpoint, seed)
        signals[epoch] = {scored.photo.id: scored for scored in checkpoint.text_only.photos}
    return {
        "recipe": regime.name,
        "trains_vision": regime.trains_vision,
        "base_model": BASE_MODEL,
        "reference": base.reference and base.reference.spec,
        "run_as": base.target and dict(base.target.details),
        "support": dict(base.support),
        "seed": seed,
        "auc": aucs,
        "intervals": intervals,
        "tpr_at_fpr": tprs,
        "queries": {"paper": paper_queries, "default": text_queries},
        "verdicts": verdicts,
        "evidence_rate": rates,
        "photos": [
            {
                "file": photo.file,
                "member": photo.label,
                "reference": _round_values(signals["0"][photo.id].reference_scores),
                "signals": {e: _round_values(row[photo.id].scores) for e, row in signals.items()},
                "scores": {
                    epoch: _round_values({name: by_id.get(photo.id) for name, by_id in row.items()})
                    for epoch, row in scores.items()
                },
            }
            for photo in split
        ],
    }


def _score_methods(checkpoint: CheckpointResult, split: Sequence[Photo]) -> dict[str, Scores]:
    def score_with_captions(captions: Mapping[str, tuple[str, ...]]) -> Scores:
        records = [
            replace(r, photo=replace(r.photo, captions=captions.get(r.photo.id, ())))
            for r in checkpoint.records
        ]
        return combine_signals(_score_records(checkpoint.text_only, records))

    methods = {"paper": combine_signals(checkpoint.paper)} if checkpoint.paper else {}
    methods |= {
        "default": combine_signals(checkpoint.text_only),
        "default_with_prefill": combine_signals(checkpoint.score_without("probabilities")),
        "default_open_weights": combine_signals(checkpoint.default),
        "default_without_captions": score_with_captions({}),
    }
    held_out = {photo.id: photo.captions[TRAINED_CAPTION_COUNT:] for photo in split}
    if any(held_out.values()):
        methods["default_other_captions"] = score_with_captions(held_out)
    for signal in checkpoint.default.settings.signals:
        methods[signal] = combine_signals(checkpoint.default, [signal])
    return methods | dict(checkpoint.baselines)


def _estimate_evidence_rate(checkpoint: CheckpointResult, seed: int) -> float | None:
    """Return the fraction of small random subsamples, each rescored alone, that give evidence."""
    groups = [[r for r in checkpoint.records if r.photo.label is label] for label in (True, False)]
    if min(map(len, groups)) < 2 * _SUBSAMPLE_GROUP_SIZE:
        return None
    rng, findings = random.Random(derive_seed(seed, "small audits")), []
    for _ in range(_SUBSAMPLE_COUNT):
        records = [r for group in groups for r in rng.sample(group, _SUBSAMPLE_GROUP_SIZE)]
        findings.append(compute_fast_verdict(_score_records(checkpoint.text_only, records)).finding)
    return findings.count("evidence") / _SUBSAMPLE_COUNT


def _score_records(inputs: AnalysisInput, records: list[PhotoRecord]) -> AnalysisInput:
    return replace(inputs, photos=tuple(score_photos(records.copy, inputs.settings)))


def _round_values(scores: Mapping[str, float | None]) -> dict[str, float | None]:
    return {name: score and round(score, _DIGITS) for name, score in scores.items()}
