"""The Plotly figures of the app and the report. Backgrounds and themes are left to the page."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb, sample_colorscale

from ..analysis.metrics import SignalMetrics
from ..analysis.results import AnalysisResults
from ..signals.registry import COMBINED, get_signal_registry
from ..stats.roc import RocCurve, SetMetrics
from ..types.photo import Group, Photo
from ..types.scores import ScoredProbe
from .labels import get_signal_aucs, get_signal_label
from .messages import FINDING_TITLES, GROUP_TITLES, describe_probe_subject

FIGURE_TITLES = {
    "probes": "Accuracy per probe",
    "scores": "Scores by group",
    "roc": "ROC for each signal",
    "log_roc": "ROC at low false-positive rates",
    "sets": "ROC for sets of K photos",
    "labelled_roc": "ROC by known labels",
}
FIGURE_NOTES = {
    "probes": "How often the model gave the true answer. Models guess well on photos that they "
    "never saw, so only a gap between the groups means anything.",
    "scores": "Each photo's score after allowing for the reference model. A box holds the middle "
    "half of a group. Training would move the suspect photos to the right of the controls.",
    "roc": "The share of suspect photos above a threshold, against the share of controls above "
    "it (the false-positive rate). "
    "The diagonal is chance, and the shading is a 95% interval at each rate.",
    "log_roc": "The same curves, stretched to show whether some photos outscore nearly every "
    "control. They begin at the lowest rate that the controls can resolve.",
    "sets": "The combined score averaged over K photos of one group. The sets reuse the same "
    "photos, so a chance gap grows with K too: go by the intervals.",
    "labelled_roc": "Known members against known non-members, whichever group they are in.",
}
# Mid-tones: legible on white and on near-black, and for color-blind readers.
_GROUP_COLORS: dict[Group, str] = {"suspect": "#d9730d", "control": "#2f7fc1"}
_SIGNAL_COLORS = ("#1b9e8a", "#c4508f", "#a08a12", "#5f9e3a", "#b5654a", "#6b8794")
_SIGNAL_DASHES = ("dash", "dashdot", "dot", "longdash", "longdashdot")
_SET_COLOR_SCALE = ["rgb(27,158,138)", "rgb(122,104,224)", "rgb(224,82,122)"]
_GRAY, _GRID = "#8a8f98", "rgba(138,143,152,0.22)"
_CHANCE_LINE = {"color": _GRAY, "dash": "dot", "width": 1}
_MAX_BARS, _MAX_POINTS = 24, 400
_LABEL_NAMES = ("Non-members", "Members")


def build_figures(results: AnalysisResults) -> dict[str, go.Figure]:
    """Return the figures that `results` has data for, under the keys of FIGURE_TITLES."""
    curves, is_by_group = results.curves, results.combined is not None
    if len(curves) == 2:  # A single signal equals the combined score.
        curves = {name: curve for name, curve in curves.items() if name != COMBINED}
    group_names = ("Controls", "Suspect photos") if is_by_group else _LABEL_NAMES
    figures = {"probes": _plot_probes(results), "scores": _plot_scores(results)}
    if curves:
        figures["roc"] = _plot_roc(curves, group_names)
        figures["log_roc"] = _plot_log_roc(curves, group_names)
        figures["sets"] = _plot_set_roc(results.curves.get(COMBINED), group_names)
    if is_by_group and results.labelled and not results.labels_are_groups:
        figures["labelled_roc"] = _plot_roc(results.labelled, _LABEL_NAMES)
    return {name: _apply_layout(figure) for name, figure in figures.items() if figure is not None}


def plot_target_aucs(targets: Mapping[str, AnalysisResults]) -> go.Figure:
    """Plot each signal's AUC and interval, with one row for each of `targets`."""
    figure, aucs = go.Figure(), [get_signal_aucs(results) for results in targets.values()]
    signals = [s for s in (*get_signal_registry(), COMBINED) if any(s in row for row in aucs)]
    for index, signal in enumerate(signals):
        rows = {row: by_signal[signal] for row, by_signal in enumerate(aucs) if signal in by_signal}
        above = [result.auc_high - result.auc for result in rows.values()]
        below = [result.auc - result.auc_low for result in rows.values()]
        figure.add_scatter(
            x=[result.auc for result in rows.values()],
            y=[row + 0.64 * ((index + 0.5) / len(signals) - 0.5) for row in rows],
            error_x={"array": above, "arrayminus": below, "width": 0},
            mode="markers",
            marker={"color": _get_line_style(signal)[0], "size": 10},
            name=get_signal_label(signal, signals),
            hovertemplate="AUC %{x:.2f}",
        )
    figure.add_vline(0.5, line=_CHANCE_LINE)
    figure.update_xaxes(title="AUC (0.5 is chance)", range=[0, 1.02])
    titles = {name: FINDING_TITLES[results.decision.finding] for name, results in targets.items()}
    labels = [f"{_escape_label(name)}<br>{title}" for name, title in titles.items()]
    return _apply_layout(_label_rows(figure, labels, 90))


def plot_exposure_curves(
    curves: Mapping[str, Mapping[int, tuple[float, float, float]]],
) -> go.Figure:
    """Plot each method in `curves`, which has (AUC, lower bound, upper bound) by epoch count."""
    figure = go.Figure()
    for index, (method, points) in enumerate(curves.items()):
        aucs, lows, highs = np.array(list(points.values())).T
        offset = 0.16 * (index - (len(curves) - 1) / 2)  # Separates the methods' error bars.
        figure.add_scatter(
            x=[epoch + offset for epoch in points],
            y=aucs.tolist(),
            error_y={"array": (highs - aucs).tolist(), "arrayminus": (aucs - lows).tolist()},
            mode="lines+markers",
            line={"color": _SIGNAL_COLORS[index], "dash": ("solid", *_SIGNAL_DASHES)[index]},
            name=method,
            hovertemplate="AUC %{y:.2f}<extra></extra>",
        )
    figure.add_hline(0.5, line=_CHANCE_LINE)
    epochs = sorted({epoch for points in curves.values() for epoch in points})
    figure.update_xaxes(title="Passes of training", tickvals=epochs)
    figure.update_yaxes(title="AUC (0.5 is chance)", range=[0.3, 1])
    return _apply_layout(figure)


def _get_line_style(signal: str) -> tuple[str, str]:
    if signal == COMBINED:
        return "#7a68e0", "solid"
    index = list(get_signal_registry()).index(signal)
    return _SIGNAL_COLORS[index % len(_SIGNAL_COLORS)], _SIGNAL_DASHES[index % len(_SIGNAL_DASHES)]


def _escape_label(text: str, max_length: int = 48) -> str:
    """Truncate and escape `text`: Plotly interprets tags, links and TeX in any label."""
    truncated = text if len(text) <= max_length else f"…{text[1 - max_length :]}"
    return html.escape(truncated, quote=False).replace("$", "&#36;")


def _to_rgba(color: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*hex_to_rgb(color), opacity)


def _apply_layout(figure: go.Figure) -> go.Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True, "title_standoff": 10}
    return figure.update_layout(
        template="none",
        height=figure.layout.height or 420,
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        font={"color": "#1f2937", "family": "system-ui, sans-serif"},
        margin={"l": 10, "r": 16, "t": 10, "b": 10},
        legend={"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "tracegroupgap": 0},
        showlegend=True,
        xaxis=axis,
        yaxis=axis,
    )


def _label_rows(figure: go.Figure, labels: Sequence[str], row_height: int) -> go.Figure:
    """Use numeric ticks, because Plotly merges categories whose `labels` are equal."""
    rows = list(range(len(labels)))
    figure.update_yaxes(tickvals=rows, ticktext=labels, range=[len(rows) - 0.5, -0.5])
    return figure.update_layout(height=130 + row_height * len(rows), yaxis_showgrid=False)


def _plot_probes(results: AnalysisResults) -> go.Figure | None:
    pairs = [(r.scored.photo, probe) for r in results.photos for probe in r.scored.probes]
    if not (pairs := [(photo, probe) for photo, probe in pairs if probe.accuracy is not None]):
        return None
    return _plot_probe_bars(pairs) if len(pairs) <= _MAX_BARS else _plot_probe_histogram(pairs)


def _add_reference(figure: go.Figure, x: Sequence[Any], y: Sequence[Any], **options: Any) -> None:
    outline = {"color": "white", "width": 1}
    marker = {"color": _GRAY, "symbol": "diamond", "size": 9, "line": outline}
    figure.add_scatter(x=x, y=y, mode="markers", marker=marker, name="Reference model", **options)


def _plot_probe_bars(pairs: Sequence[tuple[Photo, ScoredProbe]]) -> go.Figure:
    figure = go.Figure(layout_barmode="overlay")
    for group, color in _GROUP_COLORS.items():
        if rows := [row for row, (photo, _) in enumerate(pairs) if photo.group == group]:
            figure.add_bar(
                x=[pairs[row][1].accuracy for row in rows],
                y=rows,
                orientation="h",
                width=0.6,
                marker_color=color,
                name=GROUP_TITLES[group],
                texttemplate="  %{x:.0%}",
                textposition="outside",
                cliponaxis=False,
                hovertemplate="%{x:.0%}",
            )
    reference = [scored.reference_accuracy for _, scored in pairs]
    if any(accuracy is not None for accuracy in reference):
        _add_reference(figure, reference, list(range(len(pairs))))
    labels = [_format_probe_label(photo, scored) for photo, scored in pairs]
    figure.update_xaxes(title="Accuracy", range=[-0.02, 1.1], tickformat=".0%", dtick=0.25)
    return _label_rows(figure, labels, 26)


def _format_probe_label(photo: Photo, scored: ScoredProbe) -> str:
    label = _escape_label(photo.file, 22)
    if not scored.probe.answer:  # It is redacted.
        return label
    subject = describe_probe_subject(scored).lower()
    return f"{label} · {_escape_label(subject, 32)}: {_escape_label(scored.probe.answer, 22)}"


def _plot_probe_histogram(pairs: Sequence[tuple[Photo, ScoredProbe]]) -> go.Figure:
    def compute_histogram(accuracies: Sequence[float | None]) -> list[float]:
        bins = [round(4 * accuracy) for accuracy in accuracies if accuracy is not None]
        return (np.bincount(bins, minlength=5) / len(bins)).tolist() if bins else []

    figure, ticks = go.Figure(), np.linspace(0, 1, 5)
    reference_points: list[tuple[float, float]] = []
    for (group, color), offset in zip(_GROUP_COLORS.items(), (-0.045, 0.045), strict=True):
        if probes := [scored for photo, scored in pairs if photo.group == group]:
            figure.add_bar(
                x=(ticks + offset).tolist(),
                y=compute_histogram([scored.accuracy for scored in probes]),
                width=0.085,
                marker_color=color,
                name=f"{GROUP_TITLES[group]} ({len(probes):,} probes)",
                hovertemplate="%{y:.0%}",
            )
            reference = compute_histogram([scored.reference_accuracy for scored in probes])
            reference_points += zip((ticks + offset).tolist(), reference, strict=False)
    if reference_points:
        _add_reference(figure, *zip(*reference_points, strict=True), hovertemplate="%{y:.0%}")
    figure.update_xaxes(title="Accuracy on a probe", tickvals=ticks, tickformat=".0%")
    figure.update_yaxes(title="Share of probes", tickformat=".0%")
    return figure.update_layout(barmode="overlay", height=300, xaxis_showgrid=False)


def _plot_scores(results: AnalysisResults) -> go.Figure | None:
    photos = [photo for photo in results.photos if photo.score is not None]
    if len(photos) < 2 or results.case.twins:
        return None
    signals = [s for s in get_signal_registry() if any(s in photo.adjusted for photo in photos)]
    if len(signals) > 1:
        signals.append(COMBINED)
    figure = go.Figure()
    for group, color in _GROUP_COLORS.items():
        points = [
            (row, round(score, 3), _escape_label(photo.scored.photo.file), photo.scored.photo.id)
            for row, signal in enumerate(signals)
            for photo in photos
            if photo.scored.photo.group == group
            and (score := {**photo.adjusted, COMBINED: photo.score}.get(signal)) is not None
        ]
        if not points:
            continue
        rows, scores, files, ids = zip(*points, strict=True)
        box = go.Box(x=scores, y=np.array(rows) + (-0.19 if group == "suspect" else 0.19))
        box.update(name=GROUP_TITLES[group], orientation="h", width=0.3, boxpoints=False)
        box.update(marker={"color": color, "size": 5, "opacity": 0.7}, line_width=1.5)
        if len(photos) <= _MAX_POINTS:
            box.update(boxpoints="all", pointpos=0, jitter=0.8, hoveron="points")
            box.update(text=files, customdata=ids, hovertemplate="%{text}: %{x:.2f}<extra></extra>")
        figure.add_trace(box.update(fillcolor=_to_rgba(color, 0.15)))
    figure.update_xaxes(title="Score (standard deviations)")
    return _label_rows(figure, [get_signal_label(signal, signals) for signal in signals], 66)


def _format_auc(metrics: SignalMetrics | SetMetrics) -> str:
    return f"AUC {metrics.auc:.2f} ({metrics.auc_low:.2f} to {metrics.auc_high:.2f})"


def _create_roc_axes(group_names: Sequence[str], start: float = 0.0) -> go.Figure:
    diagonal = go.Scatter(x=[start, 1], y=[start, 1], mode="lines", line=_CHANCE_LINE)
    figure = go.Figure(diagonal.update(showlegend=False, hoverinfo="skip"))
    axis = {"range": [-0.01, 1.02], "tickformat": ".0%"}
    figure.update_xaxes(title=f"{group_names[0]} flagged", **axis)
    return figure.update_yaxes(title=f"{group_names[1]} flagged", **axis)


def _add_curve(figure: go.Figure, roc: RocCurve, name: str, color: str, dash: str) -> None:
    line = {"color": color, "dash": dash, "width": 2.2}
    trace = go.Scatter(x=roc[0], y=roc[1], mode="lines", name=name, legendgroup=color, line=line)
    figure.add_trace(trace.update(hovertemplate="%{y:.1%} at %{x:.1%}<extra></extra>"))


def _plot_roc(curves: Mapping[str, SignalMetrics], group_names: Sequence[str]) -> go.Figure:
    figure = _create_roc_axes(group_names)
    for signal, metrics in curves.items():
        color, dash = _get_line_style(signal)
        (fpr, low), (_, high) = metrics.band
        band = go.Scatter(x=fpr + fpr[::-1], y=low + high[::-1], mode="none", fill="toself")
        band.update(fillcolor=_to_rgba(color, 0.11), legendgroup=color)
        figure.add_trace(band.update(showlegend=False, hoverinfo="skip"))
        label = f"{get_signal_label(signal, curves)}: {_format_auc(metrics)}"
        _add_curve(figure, metrics.roc, label, color, dash)
    return figure


def _plot_log_roc(curves: Mapping[str, SignalMetrics], names: Sequence[str]) -> go.Figure | None:
    min_fpr = 1 / max(metrics.controls for metrics in curves.values())
    if min_fpr > 0.1:
        return None
    # A log scale has no zero, so a TPR of 0 is drawn below the lowest attainable rate.
    zero_tpr = min(min_fpr, 1 / max(metrics.suspects for metrics in curves.values())) / 2
    figure = _create_roc_axes(names, min_fpr)
    for signal, metrics in curves.items():
        roc = _interpolate_for_log_axes(metrics.roc, min_fpr, zero_tpr)
        _add_curve(figure, roc, get_signal_label(signal, curves), *_get_line_style(signal))

    def build_axis(start: float, ticks: Mapping[float, str]) -> dict[str, Any]:
        span = [np.log10(start) - 0.03, 0.03]
        return {"type": "log", "range": span, "tickvals": [*ticks], "ticktext": [*ticks.values()]}

    x_ticks = {tick: f"{tick * 100:g}%" for tick in (0.0001, 0.001, 0.01, 0.03, 0.1, 0.3, 1)}
    y_ticks = {zero_tpr: "0%"} | {t: label for t, label in x_ticks.items() if t >= 1.5 * zero_tpr}
    figure.update_xaxes(build_axis(min_fpr, x_ticks))
    return figure.update_yaxes(build_axis(zero_tpr, y_ticks))


def _interpolate_for_log_axes(roc: RocCurve, min_fpr: float, zero_tpr: float) -> RocCurve:
    """Add points to `roc`: tied scores give a straight segment, which is curved on log axes."""
    fpr, tpr = np.array(roc)
    added = np.setdiff1d(np.geomspace(min_fpr, 1, 40), fpr)
    fpr, tpr = np.r_[fpr, added], np.r_[tpr, np.interp(added, fpr, tpr)]
    order = np.lexsort((tpr, fpr))
    order = order[fpr[order] > 0]
    return tuple(fpr[order].tolist()), tuple(np.maximum(tpr[order], zero_tpr).tolist())


def _plot_set_roc(metrics: SignalMetrics | None, group_names: Sequence[str]) -> go.Figure | None:
    if metrics is None or not metrics.sets:
        return None
    figure = _create_roc_axes([f"Sets of {name.lower()}" for name in group_names])
    colors = sample_colorscale(_SET_COLOR_SCALE, len(metrics.sets))
    for result, color in zip(metrics.sets, colors, strict=True):
        _add_curve(figure, result.roc, f"K = {result.size}: {_format_auc(result)}", color, "solid")
    return figure
