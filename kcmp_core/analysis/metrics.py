"""Descriptive metrics of each signal: AUC, ROC curve, TPR at low FPR, and sets of K photos."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..signals.registry import COMBINED
from ..stats.auc import compute_auc, compute_auc_interval
from ..stats.permutation import FloatArray
from ..stats.roc import (
    RocCurve,
    SetMetrics,
    compute_roc_band,
    compute_roc_curve,
    compute_set_metrics,
    downsample_curve,
)
from .aggregation import get_score_column
from .sample import AnalysisSample

_FALSE_POSITIVE_RATES = (0.1, 0.05, 0.01, 0.001)


@dataclass(frozen=True, slots=True)
class SignalMetrics:
    """Metrics of the reference-adjusted score, except `raw_auc` and `reference_auc`."""

    suspects: int
    controls: int
    auc: float
    auc_low: float
    auc_high: float
    raw_auc: float | None  # Of the target's unadjusted score.
    reference_auc: float | None
    tpr_at_fpr: Mapping[float, float]  # Only at rates that the control count can resolve.
    roc: RocCurve
    band: tuple[RocCurve, RocCurve]
    sets: tuple[SetMetrics, ...]


def compute_signal_metrics(sample: AnalysisSample) -> dict[str, SignalMetrics]:
    """Evaluate each signal of `sample` that both groups have, then the combined score."""
    columns = {n: s for n, s in sample.adjusted.items() if min(sample.count_clusters(s))}
    if sample.tested_signals:
        columns[COMBINED] = sample.combined
    return {name: _evaluate_scores(sample, name, scores) for name, scores in columns.items()}


def _evaluate_scores(sample: AnalysisSample, signal: str, scores: FloatArray) -> SignalMetrics:
    ranked, is_scored = sample.rank_scores(scores), np.isfinite(scores)
    is_suspect = sample.is_suspect[sample.cluster_index]

    def compute_unadjusted_auc(rows: list[Mapping[str, float]]) -> float | None:
        column = get_score_column(rows, signal)
        suspects, controls = (column[np.isfinite(column) & g] for g in (is_suspect, ~is_suspect))
        return compute_auc(suspects, controls) if suspects.size and controls.size else None

    groups = sample.is_suspect & ranked.has_score, ~sample.is_suspect & ranked.has_score
    fpr, tpr = compute_roc_curve(is_suspect[is_scored], scores[is_scored], drop_intermediate=False)
    rates = [rate for rate in _FALSE_POSITIVE_RATES if rate * groups[1].sum() >= 1]
    interval = compute_auc_interval(ranked, sample.is_suspect)
    return SignalMetrics(
        int((is_scored & is_suspect).sum()),
        int((is_scored & ~is_suspect).sum()),
        *interval,
        raw_auc=compute_unadjusted_auc([photo.scores for photo in sample.photos]),
        reference_auc=compute_unadjusted_auc([photo.reference_scores for photo in sample.photos]),
        tpr_at_fpr={rate: float(tpr[fpr <= rate].max()) for rate in rates},
        roc=downsample_curve(fpr, tpr),
        band=compute_roc_band(ranked, groups),
        sets=compute_set_metrics(
            scores[is_scored], sample.cluster_index[is_scored], groups, interval
        ),
    )
