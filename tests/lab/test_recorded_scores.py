import json
import re
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

ROOT = Path(__file__).parents[2]


def format_auc_cells(scores_file, method):
    """Return the table cells of `method` by epoch, computed from each photo's recorded score."""
    lab, aucs = json.loads((ROOT / "assets/demo" / scores_file).read_bytes()), []
    for epoch in lab["auc"]:
        pairs = [(photo["member"], photo["scores"][epoch][method]) for photo in lab["photos"]]
        members, scores = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        aucs.append(f"{roc_auc_score(members, scores):.2f}")
    return f"| {' | '.join(aucs)} |"


def read_figures_without_intervals():
    text = (ROOT / "docs/figures.md").read_text(encoding="utf-8")
    return re.sub(r" \(0\.\d\d–[\d.]+\)", "", text)


@pytest.mark.parametrize(
    "method", ["default", "default_open_weights", "default_without_captions", "probes"]
)
def test_documented_aucs_match_committed_scores(method):
    assert format_auc_cells("lab.json", method) in read_figures_without_intervals()


@pytest.mark.parametrize("recipe", ["recaptioned", "grounded"])
@pytest.mark.parametrize("method", ["probes", "paper"])
def test_documented_exposure_curve_matches_committed_scores(recipe, method):
    cells = format_auc_cells(f"exposure/{recipe}.json", method)
    assert f"| `{recipe}` | `{method}` {cells}" in read_figures_without_intervals()
