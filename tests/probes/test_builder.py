from dataclasses import replace

import pytest

from benchmarks.accuracy.probe_quality import compute_options_only_accuracy
from kcmp_core.config import Settings
from kcmp_core.errors import InputError
from kcmp_core.lexicon import nouns
from kcmp_core.probes.builder import build_probes
from kcmp_core.probes.calibration import select_probes
from kcmp_core.probes.editing import ProbeRewriter
from kcmp_core.types.photo import View
from kcmp_core.types.probe import Confounder, Probe
from tests.fakes import FakeHelper, make_fake_toolkit
from tests.probes.scenes import BLUE, BOX, OTHER_BOX, build_probes_by_kind, make_scene


class RatingHelper(FakeHelper):
    """Rates an option 0.5 if `is_plausible` accepts it, and near 0 otherwise."""

    def __init__(self, is_plausible):
        super().__init__()
        self.is_plausible = is_plausible

    def likelihoods(self, items):
        if items[0][0].picture:
            return super().likelihoods(items)
        options = [request.prompt.rpartition(" a ")[2].rstrip("?") for request, _ in items]
        return [[0.0 if self.is_plausible(option) else -9.0, 0.0] for option in options]


def test_build_probes_one_object_returns_scored_shape_and_color_probes():
    probes = build_probes_by_kind(make_scene())
    assert (probes["shape"].answer, probes["color"].answer) == ("cup", "red")
    for probe in probes.values():
        assert probe.kept and len(set(probe.options)) == 4
        rationality = sum(c.rationality for c in probe.confounders) / 3
        assert probe.filter_score == pytest.approx((probe.relevance + rationality) / 2, abs=1e-3)
    assert not {"orange", "pink", "white", "yellow"} & set(probes["color"].options)


def test_build_probes_seed_determines_confounders():
    assert build_probes_by_kind(make_scene()) == build_probes_by_kind(make_scene())
    assert (
        len({build_probes_by_kind(make_scene(), seed=seed)["shape"].options for seed in range(4)})
        > 1
    )


@pytest.mark.parametrize("seed", range(6))
def test_build_probes_confounders_exclude_visible_classes_and_synonyms(seed):
    inputs = make_scene("mug", other_detections=[("bowl", OTHER_BOX)], description="Two bottles.")
    confounders = build_probes_by_kind(inputs, seed=seed)["shape"].options[1:]
    assert not {"cup", "wine glass", "bowl", "bottle"} & set(confounders)
    assert all(nouns.find_entry(name).size_meters < 0.5 for name in confounders)


def test_build_probes_unknown_class_returns_probes():
    probes = build_probes_by_kind(make_scene("theremin"))
    assert probes["shape"].answer == "theremin" and probes["color"].answer == "red"


def test_build_probes_same_class_visible_rejects_shape_probe():
    probes = build_probes_by_kind(make_scene(other_detections=[("mug", OTHER_BOX)]))
    assert not probes["shape"].kept and "mug is left in view" in probes["shape"].reason
    assert probes["shape"].filter_score is not None


def test_build_probes_monochrome_or_multicolored_has_no_color_probe():
    assert set(build_probes_by_kind(make_scene(color=(90, 90, 90)))) == {"shape"}
    image, scene, objects = make_scene()
    image.paste(BLUE, (40, 40, 70, 110))
    assert set(build_probes_by_kind((image, scene, objects))) == {"shape"}


def test_build_probes_gray_photo_with_logo_rejects_color_probe():
    image, scene, objects = make_scene(color=(20, 20, 20))
    image.paste(BLUE, (300, 220, 320, 240))
    assert "photo is gray" in build_probes_by_kind((image, scene, objects))["color"].reason


def test_build_probes_few_possible_colors_pads_confounders():
    probe = build_probes_by_kind(make_scene("banana", (235, 215, 40)))["color"]
    assert (probe.answer, probe.kept, len(set(probe.options))) == ("yellow", True, 4)
    assert "orange" not in probe.options


def test_build_probes_implausible_confounder_is_replaced():
    implausible = build_probes_by_kind(
        make_scene(), make_fake_toolkit(RatingHelper(lambda _: True))
    )["shape"].options[1]
    probe = build_probes_by_kind(
        make_scene(), make_fake_toolkit(RatingHelper(lambda word: word != implausible))
    )["shape"]
    assert probe.kept and implausible not in probe.options and len(probe.options) == 4


def test_build_probes_only_answer_plausible_rejects_probe():
    probe = build_probes_by_kind(
        make_scene(), make_fake_toolkit(RatingHelper(lambda word: word == "cup"))
    )["shape"]
    assert not probe.kept and "context gives the answer away" in probe.reason


def test_build_probes_paper_preset_keeps_all_with_same_views():
    inputs = make_scene("person", other_detections=[("person", OTHER_BOX)])
    refined, paper = build_probes_by_kind(inputs), build_probes_by_kind(inputs, preset="paper")
    assert set(refined) == {"shape"} and not refined["shape"].kept
    assert paper["shape"].kept and paper["color"].kept
    assert paper["shape"].view == refined["shape"].view


def test_build_probes_simplified_preset_skips_calibration():
    probes = build_probes_by_kind(
        make_scene(), make_fake_toolkit(RatingHelper(pytest.fail)), "simplified"
    )
    assert [(p.kept, p.relevance, p.filter_score) for p in probes.values()] == [
        (True, None, None)
    ] * 2


def test_build_probes_image_color_scope_uses_dominant_color():
    image, scene, objects = make_scene()
    image.paste(BLUE, (110, 0, 320, 240))
    probe = build_probes_by_kind((image, scene, objects), color_scope="image")["color"]
    assert (probe.answer, probe.view, probe.object_id) == ("blue", View("photo", "gray"), "")


def test_build_probes_only_argument_restricts_objects():
    image, scene, (first,) = make_scene()
    objects = [first, replace(first, id="second", name="vase")]
    probes = build_probes(image, scene, objects, make_fake_toolkit(), Settings(), only=["second"])
    assert {probe.object_id for probe in probes} == {"second"}


def make_probe(name, score=0.5, others=("x", "y", "z"), **fields):
    view, confounders = View("photo", "shape", BOX), tuple(map(Confounder, others))
    return Probe(name, "photo", name, "shape", view, name, confounders, None, score, **fields)


def test_select_probes_user_decisions_override_top_n():
    probes = [
        make_probe("excluded", 0.9, decision="exclude"),
        make_probe("rejected", 0.8, rejection_reason="Guessable."),
        make_probe("third", 0.2),
        make_probe("best", 0.7),
        make_probe("included", 0.1, rejection_reason="Guessable.", decision="include"),
    ]
    selected = select_probes(probes, Settings(probes_per_photo=2))
    assert [probe.id for probe in selected if probe.kept] == ["best", "included"]
    assert selected[1].reason == "Guessable." and "top 2" in selected[2].reason
    assert not any(probe.kept for probe in select_probes(probes, Settings(kinds=("color",))))


def test_select_probes_black_answers_are_subsampled_unless_alone():
    choice_settings = Settings(probe_form="choice")
    black = [replace(make_probe(str(n), 0.9), kind="color", answer="black") for n in range(200)]
    with_alternative = [
        select_probes([probe, make_probe("cup", 0.1)], choice_settings)[0] for probe in black
    ]
    assert 25 < sum(probe.kept for probe in with_alternative) < 55
    assert all(select_probes([probe], choice_settings)[0].kept for probe in black)
    edited = [replace(probe, edited=True) for probe in black[:7]]
    assert all(
        probe.kept for probe in select_probes([*edited, make_probe("cup", 0.1)], choice_settings)
    )


def test_set_options_valid_options_are_normalized_and_recalibrated():
    inputs, tools = make_scene(), make_fake_toolkit(RatingHelper(lambda word: word != "whale"))
    probe = build_probes_by_kind(inputs)["shape"]
    edited = ProbeRewriter(probe, *inputs, tools, Settings()).set_options(
        " A Mug", ["whale", "Bowl", "jar"]
    )
    assert edited.id == probe.id and edited.edited
    assert edited.options == ("mug", "whale", "bowl", "jar")
    assert [c.rationality for c in edited.confounders] == [0, 1, 1]


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("shape", ["cup", "mugs", "bowl", "jar"], "same thing"),
        ("shape", ["cup", "faucet", "tap", "jar"], "same thing"),
        ("color", ["gray", "grey", "red", "blue"], "same thing"),
        ("color", ["red", "teal", "blue", "gray"], "same thing"),
        ("shape", ["cup", "bowl", "jar"], "3 wrong options"),
        ("shape", ["cup", " ", "bowl", "jar"], "empty"),
        ("shape", ["cup", "<b>x</b>", "bowl", "jar"], "plain words"),
    ],
)
def test_set_options_invalid_options_raises_with_cause(kind, options, cause):
    inputs = make_scene()
    probe = build_probes_by_kind(inputs)[kind]
    editor = ProbeRewriter(probe, *inputs, make_fake_toolkit(), Settings())
    with pytest.raises(InputError, match=cause):
        editor.set_options(options[0], options[1:])


def test_resample_confounders_keeps_answer_and_replaces_confounders():
    inputs = make_scene()
    probe = build_probes_by_kind(inputs)["shape"]
    resampled = ProbeRewriter(
        probe, *inputs, make_fake_toolkit(), Settings()
    ).resample_confounders()
    assert set(resampled.options) & set(probe.options) == {"cup"} and len(resampled.options) == 4


def test_options_only_accuracy_repeated_answer_is_one_and_unseen_is_chance():
    assert compute_options_only_accuracy([[make_probe("person")] for _ in range(5)]) == 1
    unseen = [[make_probe(f"a{n}", others=(f"b{n}", f"c{n}", f"d{n}"))] for n in range(5)]
    assert compute_options_only_accuracy(unseen) == 0.25
