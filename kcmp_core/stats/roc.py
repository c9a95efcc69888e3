"""ROC curves with bootstrap bands, and the AUC of means over sets of K observations."""

import math
from dataclasses import dataclass

import numpy as np

from .auc import INTERVAL_QUANTILES, compute_auc, resample_clusters
from .permutation import SEED, BoolArray, FloatArray, IndexArray, RankedScores

SET_SIZES = (1, 2, 5, 10, 20, 30, 60)
_SET_COUNT, _RESAMPLED_SET_COUNT, _RESAMPLE_COUNT = 1_000, 200, 200

type RocCurve = tuple[tuple[float, ...], tuple[float, ...]]  # FPR and TPR.
type Groups = tuple[BoolArray, BoolArray]  # The scored suspect clusters and control clusters.


@dataclass(frozen=True, slots=True)
class SetMetrics:
    size: int  # K
    auc: float
    auc_low: float
    auc_high: float
    accuracy: float
    roc: RocCurve


def compute_roc_curve(
    is_positive: BoolArray, scores: FloatArray, drop_intermediate: bool = True
) -> tuple[FloatArray, FloatArray]:
    """Return the FPR and the TPR of `scores` against `is_positive` at each threshold."""
    from sklearn.metrics import roc_curve  # Slow to import, and a scan has no curve.

    fpr, tpr, _ = roc_curve(is_positive, scores, drop_intermediate=drop_intermediate)
    return fpr, tpr


def downsample_curve(fpr: FloatArray, tpr: FloatArray) -> RocCurve:
    """Keep at most 500 points of `fpr` and `tpr`, densest at the start for a log scale."""
    positions = np.r_[np.linspace(0, len(fpr) - 1, 400), np.geomspace(1, len(fpr) - 1, 100)]
    indices = np.unique(positions.round().astype(int))
    return tuple(fpr[indices].round(6).tolist()), tuple(tpr[indices].round(6).tolist())


def compute_roc_band(ranked: RankedScores, groups: Groups) -> tuple[RocCurve, RocCurve]:
    """Return the pointwise 95% band of the ROC curve of `ranked`, resampling within `groups`."""
    rng, fpr, curves = np.random.default_rng(SEED), np.linspace(0, 1, 51), []
    for _ in range(_RESAMPLE_COUNT):
        masses = (ranked.counts.T @ resample_clusters(rng, group, 1) for group in groups)
        tp, fp = (np.r_[0, mass[::-1].cumsum()] for mass in masses)
        curves.append(np.interp(fpr, fp / fp[-1], tp / tp[-1]))
    low, high = np.quantile(curves, INTERVAL_QUANTILES, axis=0)
    return downsample_curve(fpr, low), downsample_curve(fpr, high)


def compute_set_metrics(
    scores: FloatArray, clusters: IndexArray, groups: Groups, interval: tuple[float, float, float]
) -> tuple[SetMetrics, ...]:
    """Evaluate means of K finite `scores` within `groups`. `interval` is the exact AUC for K = 1.

    All sets share one pool of scores, so the bootstrap resamples `clusters`, never sets.
    """
    # A set of more than half of a group is nearly the same set in every draw.
    sizes = np.array([k for k in SET_SIZES if 2 * k <= min(group.sum() for group in groups)])
    if len(sizes) < 2:
        return ()
    rng = np.random.default_rng(SEED)

    def sample_set_means(pool: FloatArray, count: int) -> FloatArray:
        # Each shuffle of the pool is cut into as many sets as it holds, which keeps this linear.
        per_shuffle = len(pool) // sizes[-1]
        shuffled = rng.permuted(np.tile(pool, (math.ceil(count / per_shuffle), 1)), axis=1)
        sets = shuffled[:, : per_shuffle * sizes[-1]].reshape(-1, sizes[-1])[:count]
        return (sets.cumsum(axis=1)[:, sizes - 1] / sizes).T.round(9)

    def resample_aucs() -> list[float]:
        repeats = (resample_clusters(rng, group, 1)[clusters, 0].astype(int) for group in groups)
        means = (sample_set_means(scores.repeat(r), _RESAMPLED_SET_COUNT) for r in repeats)
        return [compute_auc(*pair) for pair in zip(*means, strict=True)]

    means = [sample_set_means(scores[group[clusters]], _SET_COUNT) for group in groups]
    bounds = np.quantile([resample_aucs() for _ in range(_RESAMPLE_COUNT)], INTERVAL_QUANTILES, 0)
    results = []
    for size, suspects, controls, low, high in zip(sizes, *means, *bounds, strict=True):
        auc, low, high = interval if size == 1 else (compute_auc(suspects, controls), low, high)
        is_suspect = np.arange(2 * _SET_COUNT) < _SET_COUNT
        fpr, tpr = compute_roc_curve(is_suspect, np.r_[suspects, controls])
        accuracy = float(np.mean(np.sign(suspects - controls) + 1) / 2)
        low, high = float(min(low, auc)), float(max(high, auc))
        results.append(SetMetrics(int(size), auc, low, high, accuracy, downsample_curve(fpr, tpr)))
    return tuple(results)
