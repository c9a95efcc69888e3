from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from kcmp_core.config import PRESETS, Settings
from kcmp_core.errors import InputError
from kcmp_core.imaging.geometry import compute_box_iou
from kcmp_core.probes.builder import build_probes
from kcmp_core.probes.detection import find_objects, label_mask
from kcmp_core.probes.helpers.ranking import DESCRIBE_PROMPT, LABEL_PROMPT
from kcmp_core.probes.regions import find_colored_region
from kcmp_core.protocols import Detection
from kcmp_core.signals.base import BlindPhoto
from kcmp_core.signals.questions import build_photo_questions
from kcmp_core.types.photo import Scene
from tests.fakes import make_fake_toolkit
from tests.probes.scenes import BOX, OTHER_BOX, make_scene


class StubDetector:
    def __init__(self, *detections, open_vocabulary=False):
        self.detections, self.open_vocabulary = list(detections), open_vocabulary

    def detect(self, image, names):
        self.names = names
        return self.detections


def detect_objects(detector, image=None):
    tools = replace(make_fake_toolkit(), detector=detector)
    return find_objects("photo", image or make_scene()[0], tools, Settings())


def test_find_objects_unsuitable_detections_are_recorded_only_in_scene():
    scene, objects = detect_objects(
        StubDetector(
            Detection("cup", BOX, 0.99),
            Detection("mug", (42, 42, 100, 110), 0.9),
            Detection("fork", (0, 0, 5, 5), 0.99),
            Detection("wall", (0, 0, 320, 100), 0.99),
            Detection("dining table", (0, 0, 320, 240), 0.99),
            Detection("vase", OTHER_BOX, 0.55),
        )
    )
    assert [(item.name, item.box) for item in objects] == [("cup", BOX)]
    assert {"fork", "vase"} <= {name for name, _ in scene.detections}
    assert scene.method_version > Scene("saved in format 1").method_version


def test_find_objects_adjacent_instances_are_merged():
    _, objects = detect_objects(
        StubDetector(*(Detection("apple", (x, 40, x + 40, 80), 0.9) for x in (40, 90)))
    )
    assert [(item.name, item.box) for item in objects] == [("apple", (40, 40, 130, 80))]


def test_find_objects_open_vocabulary_detector_receives_helper_names():
    detector = StubDetector(Detection("cup", BOX, 0.7), open_vocabulary=True)
    assert [item.name for item in detect_objects(detector)[1]] == ["cup"]
    assert {"cup", "book", "vase"} <= set(detector.names)


def test_find_objects_no_detections_helper_labels_region():
    image = make_scene()[0]
    red = np.asarray(image)[..., 0] > 200
    tools = replace(make_fake_toolkit(), detector=StubDetector())
    tools.segmenter.segment = lambda _, prompts: [(red, 0.9), (~red, 1.0)]
    _, objects = find_objects("photo", image, tools, Settings())
    assert [(item.name, item.box, item.source) for item in objects] == [("banana", BOX, "region")]


@pytest.mark.parametrize(
    "legible_text", ["ACME", "Corner Bakery.", "Sightseeing tour of Leeds", "Skiing"]
)
def test_find_objects_legible_text_or_activity_is_not_a_label(legible_text):
    image = make_scene()[0]
    red = np.asarray(image)[..., 0] > 200
    tools = replace(make_fake_toolkit(), detector=StubDetector())
    tools.segmenter.segment = lambda _, prompts: [(red, 0.9), (~red, 1.0)]
    tools.helper.answer = lambda request: (
        legible_text if "one noun" in request.prompt else "A street."
    )
    assert find_objects("photo", image, tools, Settings())[1] == []


def test_find_objects_no_objects_sets_scene_note():
    tools = replace(make_fake_toolkit(), detector=StubDetector())
    tools.segmenter.segment = lambda _, prompts: [(np.ones((90, 90), bool), 1.0)] * len(prompts)
    scene, objects = find_objects("photo", Image.new("RGB", (90, 90), "red"), tools, Settings())
    assert objects == [] and "No distinct object" in scene.note


def test_label_mask_empty_mask_raises_input_error():
    with pytest.raises(InputError, match="empty"):
        label_mask("photo", make_scene()[0], np.zeros((240, 320), bool), make_fake_toolkit())


def make_ground_image(color, ground="white"):
    image = Image.new("RGB", (320, 240), ground)
    image.paste(color, BOX)
    return image


def create_unsure_toolkit(answer):
    """Its helper replies with `answer` and confirms anything, and its detector finds nothing."""
    tools = replace(make_fake_toolkit(), detector=StubDetector())
    tools.helper.answer = lambda request: answer(request.prompt)
    tools.helper.likelihoods = lambda items: [[0, *[-5] * (len(t) - 1)] for _, t in items]
    return tools


def test_find_objects_sole_object_on_uniform_background_gets_subject_name():
    replies = {DESCRIBE_PROMPT: "A gray bag.", LABEL_PROMPT: "Background"}
    tools = create_unsure_toolkit(lambda prompt: replies.get(prompt, "Bag"))
    _, objects = find_objects("photo", make_ground_image((90, 90, 90)), tools, Settings())
    assert [(item.name, item.box) for item in objects] == [("bag", BOX)]


def test_find_objects_nothing_named_asks_color_of_boxed_area():
    image, tools = make_ground_image((35, 70, 205)), create_unsure_toolkit(lambda _: "Background")
    image.paste((30, 160, 60), (200, 200, 230, 230))
    scene, objects = find_objects("photo", image, tools, Settings())
    probes = build_probes(image, scene, objects, tools, Settings())
    [probe] = kept = tuple(probe for probe in probes if probe.kept)
    assert (probe.kind, probe.answer) == ("color", "blue")
    assert compute_box_iou(probe.view.box, BOX) > 0.9
    assert {p.kind for p in build_probes(image, scene, objects, tools, PRESETS["paper"])} == {
        "color"
    }
    photo = BlindPhoto("photo", probes=kept, objects=tuple(objects))
    questions = build_photo_questions(photo, Settings(signals=("probes",)))
    assert {(q.view, "area in the box" in q.prompt) for q in questions} == {(probe.view, True)}


@pytest.mark.parametrize("color", [(205, 30, 35), (200, 160, 130), (70, 80, 100)])
def test_find_colored_region_red_skin_or_shade_is_not_used(color):
    assert find_colored_region(make_ground_image(color)) is None
