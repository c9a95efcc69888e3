"""The lab page: recorded scores of a model whose training photos are known."""

import json
from functools import cache
from pathlib import Path

from kcmp_core.analysis.inputs import AnalysisInput
from kcmp_core.signals.registry import get_signal_weights
from kcmp_core.types.photo import Group, Photo
from kcmp_core.types.scores import ScoredPhoto

from ..server import demo
from ..server.context import RequestContext
from .results import serialize_figures

METHOD_TITLES = {
    "default": "KCMP, with the captions that were trained on",
    "default_with_prefill": "The same, also beginning the model's reply with part of the caption",
    "default_open_weights": "The same, also reading the model's probabilities (open weights)",
    "default_other_captions": "KCMP, with other captions of the same photos",
    "default_without_captions": "KCMP, without captions",
    "probes": "KCMP's probes alone",
    "paper": "The paper's method",
}
_RECIPE_TITLES = {
    "recaptioned": "Trained on a description of each photo",
    "grounded": "Trained on questions about each photo's objects",
}


def render_lab_page(context: RequestContext) -> str:
    """Render the scores after the number of epochs in `route.show`, by default the largest."""
    if not demo.LAB_SCORES_PATH.exists():
        return context.render_template("lab/page", lab=None)
    lab = json.loads(demo.LAB_SCORES_PATH.read_bytes())
    checkpoints = sorted(lab["auc"], key=int)
    epochs = context.route.show if context.route.show in checkpoints else checkpoints[-1]
    aucs, intervals = lab["auc"][epochs], lab["intervals"][epochs]
    names = [name for name in METHOD_TITLES if intervals.get(name)]
    methods = [(METHOD_TITLES[name], aucs[name], *intervals[name]) for name in names]
    figures = _build_figures(demo.LAB_SCORES_PATH, epochs)
    values = {"checkpoints": checkpoints, "epochs": epochs, "methods": methods, "figures": figures}
    exposure_figures = _build_exposure_figures(demo.EXPOSURE_DIRECTORY)
    return context.render_template("lab/page", lab=lab, exposure_figures=exposure_figures, **values)


@cache
def _build_figures(scores_path: Path, epochs: str) -> list[tuple[str, ...]]:
    from kcmp_core.reporting.results import compute_results  # SciPy would slow the first page.

    scored = []
    for row in json.loads(scores_path.read_bytes())["photos"]:
        group: Group = "suspect" if row["member"] else "control"
        photo = Photo(row["file"], row["file"], "", 0, 0, group)
        scores = row["signals"].get(epochs, {})
        scored.append(ScoredPhoto(photo, scores=scores, reference_scores=row["reference"]))
    return serialize_figures(compute_results(AnalysisInput(tuple(scored), get_signal_weights())))


@cache
def _build_exposure_figures(scores_directory: Path) -> list[tuple[str, ...]]:
    """Return the arguments of the `figure` macro for each recipe in `scores_directory`."""
    from kcmp_core.reporting.plots import plot_exposure_curves

    figures: list[tuple[str, ...]] = []
    for recipe, title in _RECIPE_TITLES.items():
        lab = json.loads((scores_directory / f"{recipe}.json").read_bytes())
        curves = {
            METHOD_TITLES[method]: {
                int(epochs): (lab["auc"][epochs][method], *intervals[method])
                for epochs, intervals in lab["intervals"].items()
            }
            for method in ("probes", "paper")
        }
        note = f"The lab's {recipe} recipe. Each bar is a 95% interval."
        figures.append((recipe, title, note, plot_exposure_curves(curves).to_json()))
    return figures
