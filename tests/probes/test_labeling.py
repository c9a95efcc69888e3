"""A label or a color is kept only if a second model agrees."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from kcmp_core.config import Settings
from kcmp_core.imaging.geometry import pack_mask
from kcmp_core.probes.builder import build_probes
from kcmp_core.probes.detection import find_objects
from kcmp_core.protocols import Detection
from kcmp_core.types.probe import UNNAMED_AREA
from tests.fakes import FakeHelper, make_fake_toolkit
from tests.probes.scenes import BLUE, BOX, OTHER_BOX, build_probes_by_kind, make_scene
from tests.probes.test_detection import StubDetector


class ScriptedHelper(FakeHelper):
    """Reports only `names` as present, the subject first, and `color` for every object."""

    def __init__(self, *names, color="red", description="A photo."):
        super().__init__()
        self.names, self.color = names, color
        self.answer = lambda request: names[0] if "one noun" in request.prompt else description

    def likelihoods(self, items):
        def get_reply(request):
            if request.prompt.startswith("What color"):
                return self.color.capitalize()
            is_present = not request.picture or any(name in request.prompt for name in self.names)
            return "Yes" if is_present else "No"

        return [
            [0 if text == get_reply(request) else -9 for text in texts] for request, texts in items
        ]


class ConstantClip:
    """Classifies every image as `name`."""

    supports_images = True

    def __init__(self, name):
        self.name = name

    def embed_texts(self, texts):
        return np.array([[text == f"a photo of a {self.name}", 0.0] for text in texts])

    def embed_images(self, images):
        return np.array([[1.0, 0.0]] * len(images))


def detect_objects(helper, clip, *detections, image=None):
    tools = replace(
        make_fake_toolkit(helper), detector=StubDetector(*detections), embedder=ConstantClip(clip)
    )
    return find_objects("photo", image or make_scene()[0], tools, Settings())[1]


@pytest.mark.parametrize(
    ("detected", "confidence", "clip", "helper", "names"),
    [
        ("chair", 0.99, "bare leg", "person", []),
        ("chair", 0.99, "bare leg", "chair", ["chair"]),
        ("chair", 0.8, "bare leg", "chair", []),  # A chair is present, but not in this box.
        ("chair", 0.95, "chair", "person", ["chair"]),
        ("cat", 0.99, "bear", "bear", ["bear"]),
        ("cat", 0.99, "bear", "cat", []),
        ("clock", 0.99, "watch", "watch", ["watch"]),
    ],
)
def test_find_objects_label_requires_two_agreeing_models(detected, confidence, clip, helper, names):
    objects = detect_objects(ScriptedHelper(helper), clip, Detection(detected, BOX, confidence))
    assert [item.name for item in objects] == names


def test_find_objects_small_object_on_uniform_background_gets_helper_label():
    image = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).ellipse((10, 10, 47, 47), "pink")  # Misses every grid point.
    tools = replace(
        make_fake_toolkit(ScriptedHelper("Lampions.", "lampion")),
        detector=StubDetector(),
        embedder=ConstantClip("lampion"),
    )
    pink, segment = np.asarray(image)[..., 1] < 250, tools.segmenter.segment
    tools.segmenter.segment = lambda encoded, prompts: [
        (mask & pink, quality) for mask, quality in segment(encoded, prompts)
    ]
    (item,) = find_objects("photo", image, tools, Settings())[1]
    assert (item.name, item.box, item.source) == ("lampion", (10, 10, 48, 48), "region")


@pytest.mark.parametrize(("written", "names"), [(False, ["lampion"]), (True, [])])
def test_find_objects_word_written_in_image_is_not_a_label(written, names):
    class TextReadingClip(ConstantClip):
        def embed_texts(self, texts):
            text_similarity = [[2.0 * (written and "in writing" in text), 0] for text in texts]
            return super().embed_texts(texts) + text_similarity

    tools = replace(
        make_fake_toolkit(ScriptedHelper("lampion")),
        detector=StubDetector(Detection("lampion", BOX, 0.8)),
        embedder=TextReadingClip("lampion"),
    )
    objects = find_objects("photo", make_scene()[0], tools, Settings())[1]
    assert [item.name for item in objects] == names


def test_find_objects_part_of_painting_is_not_labeled_painting():
    helper = ScriptedHelper("painting", description="A painting of a harbour.")
    assert detect_objects(helper, "painting") == []


def test_build_probes_landscape_has_only_sky_color_probe():
    image = Image.new("RGB", (320, 240), (20, 70, 20))
    image.paste((240, 130, 30), (0, 0, 320, 110))
    image.paste(BLUE, (0, 225, 320, 240))
    tools = replace(
        make_fake_toolkit(ScriptedHelper("sky", color="orange")),
        detector=StubDetector(),
        embedder=ConstantClip("sky"),
    )
    sky = np.asarray(image)[..., 0] > 200
    tools.segmenter.segment = lambda _, prompts: [(sky, 0.9)] * len(prompts)
    scene, objects = find_objects("photo", image, tools, Settings())
    kept = [p for p in build_probes(image, scene, objects, tools, Settings()) if p.kept]
    assert [item.name for item in objects] == ["sky", UNNAMED_AREA]
    assert [(probe.kind, probe.answer) for probe in kept] == [("color", "orange")]


def test_find_objects_bags_of_two_people_are_not_merged():
    people = [Detection("person", (x, 0, x + 60, 200), 0.99) for x in (30, 90)]
    bags = [Detection("handbag", (x, 60, x + 45, 100), 0.99) for x in (40, 92)]
    objects = detect_objects(ScriptedHelper("handbag"), "handbag", *people, *bags)
    assert [item.box for item in objects if item.name == "handbag"] == [bag.box for bag in bags]


@pytest.mark.parametrize(
    ("clip", "worn", "names"),
    [("shirt", "shirt", ["shirt"]), ("shirt", "person", []), ("bare leg", "shorts", [])],
)
def test_find_objects_garment_requires_clip_and_helper(clip, worn, names):
    image = Image.new("RGB", (320, 240), "white")
    image.paste("red", (100, 60, 160, 120))
    person = Detection("person", (100, 20, 160, 220), 0.99)
    objects = detect_objects(ScriptedHelper(worn), clip, person, image=image)
    assert [item.name for item in objects] == ["person", *names]


def test_build_probes_color_unconfirmed_by_helper_is_rejected():
    probe = build_probes_by_kind(
        make_scene(color=BLUE), make_fake_toolkit(ScriptedHelper("cup", color="white"))
    )["color"]
    assert not probe.kept and "does not look blue" in probe.reason


def test_build_probes_multicolored_object_uses_helper_color():
    image, scene, objects = make_scene("bus")
    image.paste(BLUE, (40, 40, 65, 110))
    probe = build_probes_by_kind(
        (image, scene, objects), make_fake_toolkit(ScriptedHelper("bus", color="blue"))
    )["color"]
    assert probe.kept and probe.answer == "blue" and "red" not in probe.options


def test_build_probes_two_objects_with_same_name_keeps_at_most_one():
    image, scene, (small,) = make_scene(other_detections=[("cup", OTHER_BOX)])
    image.paste(BLUE, OTHER_BOX)
    pixels = np.zeros((240, 320), dtype=bool)
    pixels[120:200, 200:260] = True
    large = replace(small, id="large", box=OTHER_BOX, mask=pack_mask(pixels))

    def get_kept_probes(color):
        tools = make_fake_toolkit(ScriptedHelper("cup", color=color))
        probes = build_probes(image, scene, [small, large], tools, Settings())
        return [(probe.object_id, probe.answer) for probe in probes if probe.kept]

    assert get_kept_probes("blue") == [("large", "blue")]
    assert get_kept_probes("red") == [("object", "red")]
    assert get_kept_probes("green") == []


def test_build_probes_shape_probe_keeps_tie_and_rejects_shirt():
    assert build_probes_by_kind(make_scene("tie"))["shape"].kept
    assert not build_probes_by_kind(make_scene("shirt"))["shape"].kept


def test_find_objects_denied_class_falls_back_to_described_parent():
    helper = ScriptedHelper("bunk", description="A blue bag with straps.")
    helper.likelihoods = lambda items: [
        [0, -5] if "Is there a bag " in request.prompt else [-5, 0] for request, _ in items
    ]
    detector = StubDetector(Detection("handbag", BOX, 0.98))
    tools = replace(make_fake_toolkit(helper), detector=detector, embedder=ConstantClip("backpack"))
    objects = find_objects("photo", make_scene()[0], tools, Settings())[1]
    assert [(item.name, item.box) for item in objects] == [("bag", BOX)]
