"""Detect, segment and label the objects of a photo, blind to its group and captions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from ..config import Settings
from ..errors import InputError
from ..imaging import geometry
from ..imaging.geometry import compute_box_area, compute_box_iou, compute_covered_fraction
from ..lexicon import nouns
from ..protocols import Detection, MaskPrompt, Toolkit
from ..text import stems
from ..types.photo import Box, PhotoObject, Scene
from ..types.probe import UNNAMED_AREA
from ..utils.hashing import hash_json
from .candidates import ProbeContext
from .helpers import create_helper
from .helpers.base import SceneDescription
from .helpers.ranking import RankingHelper
from .labeling import (
    ANY,
    HIGH_CONFIDENCE,
    LIKELY,
    LabelCandidate,
    ZeroShotClassifier,
    segment_person_parts,
)
from .notes import MONOCHROME_NOTE, NO_OBJECT_NOTE
from .palette import is_monochrome
from .regions import (
    MIN_AREA_FRACTION,
    Region,
    clean_region,
    find_colored_region,
    find_foreground_boxes,
    propose_regions,
    segment_regions,
)
from .shape import find_shape_rejection_reason

METHOD_VERSION = 3  # Increment when the detected objects change, and with them probe difficulty.
DESCRIPTIONS_PER_BATCH = 8  # Small, since no progress is reported during a batch.
_MIN_CONFIDENCE = 0.6
_MAX_AREA_FRACTION = 0.9
_MAX_DETECTIONS, _MAX_REGIONS, _MAX_CLUSTER_SIZE = 9, 3, 8
_MAX_PER_CLASS = 2  # A question refers to its object by name, so a third instance adds nothing.
_MAX_HELPER_REGIONS = 2  # A local helper needs a vision pass for each region that it labels.
_MIN_CLASS_COUNT = 2
_MIN_PERSON_FRACTION = 0.02  # Of the image. A smaller person's garments cannot be resolved.


def embed_scenes(images: Mapping[str, Image], tools: Toolkit) -> list[Scene]:
    """Return scenes with only the embeddings of `images`, which the verdict's checks need."""
    scenes = [Scene(photo_id, method_version=METHOD_VERSION) for photo_id in images]
    if not tools.embedder.supports_images:
        return scenes
    vectors = tools.embedder.embed_images(list(images.values()))
    return [
        replace(scene, embedding=tuple(round(float(value), 4) for value in vector))
        for scene, vector in zip(scenes, vectors, strict=True)
    ]


def describe_scenes(images: Mapping[str, Image], tools: Toolkit) -> dict[str, SceneDescription]:
    """Describe `images` in one batch, by photo id. The helper of `tools` must have open weights."""
    helper = RankingHelper(tools.helper, tools.embedder)
    return helper.describe_scenes(images, tools.detector.open_vocabulary)


def analyze_scene(
    photo_id: str, image: Image, tools: Toolkit, description: SceneDescription | None = None
) -> Scene:
    """Detect the objects of `image` without segmenting them. A missing `description` is written."""
    description = description or _describe_scene(photo_id, image, tools)
    return _build_scene(photo_id, image, description, tools)[0]


def find_objects(
    photo_id: str,
    image: Image,
    tools: Toolkit,
    settings: Settings,
    description: SceneDescription | None = None,
) -> tuple[Scene, list[PhotoObject]]:
    """Return the scene of `image`, and the labeled masks that suit probes under `settings`."""
    helper = create_helper(tools)
    description = description or _describe_scene(photo_id, image, tools)
    scene, detections = _build_scene(photo_id, image, description, tools)
    classifier = ZeroShotClassifier(image, tools.embedder, description, detections)
    encoded, has_color = tools.segmenter.encode(image), not is_monochrome(image)

    def confirm_labels(candidates: Sequence[LabelCandidate]) -> list[PhotoObject]:
        names = dict.fromkeys(n for c in candidates for n, t in c.thresholds.items() if t > ANY)
        presence = helper.estimate_presence(photo_id, image, description, list(names))
        labeled = ((c.select_confirmed_name(presence), c) for c in candidates)
        return [_create_object(photo_id, name, candidate) for name, candidate in labeled if name]

    limit = max(_MAX_DETECTIONS, settings.probes_per_photo)
    objects = confirm_labels([*_segment_detections(classifier, encoded, tools, limit, has_color)])
    can_classify = tools.embedder.supports_images
    if not objects or (can_classify and _needs_more_objects(objects, description)):
        regions, scenery = propose_regions(image, encoded, tools)
        regions = [r for r in regions if all(compute_box_iou(r.box, o.box) < 0.5 for o in objects)]
        candidates = _classify_regions(regions, classifier) if can_classify else []
        if len({item.name for item in objects}) < _MIN_CLASS_COUNT and has_color:
            candidates += [LabelCandidate(r, classifier.classify_scenery(r)) for r in scenery]
        objects += _select_new_classes(confirm_labels(candidates), objects)
        objects = objects or confirm_labels([*_segment_sole_subject(classifier, encoded, tools)])
        if not objects and (regions := regions[:_MAX_HELPER_REGIONS]):
            names = helper.label_regions(photo_id, image, regions)
            candidates = [
                LabelCandidate(region, classifier.verify_label(name, region, 0.0))
                for name, region in zip(names, regions, strict=True)
                if not (nouns.is_background(name) or nouns.is_person(name))
            ]
            objects = _select_new_classes(confirm_labels(candidates), [])

    contexts = (ProbeContext(item, image, scene, objects, tools.embedder) for item in objects)
    may_lack_probe = all(find_shape_rejection_reason(c, c.name) for c in contexts)
    if may_lack_probe and has_color and (region := find_colored_region(image)):
        objects.append(_create_object(photo_id, UNNAMED_AREA, LabelCandidate(region, {})))

    note = NO_OBJECT_NOTE if not objects else "" if has_color else MONOCHROME_NOTE
    return replace(scene, note=note), list({item.id: item for item in objects}.values())


def label_mask(photo_id: str, image: Image, mask: geometry.MaskArray, tools: Toolkit) -> str:
    """Return the helper's name for the object under the user's `mask` in `image`."""
    if (box := geometry.compute_bounding_box(mask)) is None:
        raise InputError("The mask is empty, so there is nothing to name. Mark the object first.")
    return create_helper(tools).label_regions(photo_id, image, [Region(mask, box, 1.0)])[0]


def _describe_scene(photo_id: str, image: Image, tools: Toolkit) -> SceneDescription:
    return create_helper(tools).describe_scene(photo_id, image, tools.detector.open_vocabulary)


def _build_scene(
    photo_id: str, image: Image, description: SceneDescription, tools: Toolkit
) -> tuple[Scene, list[Detection]]:
    names = [name for name in description.names if not nouns.is_background(name)]
    detections: list[Detection] = []
    for item in sorted(tools.detector.detect(image, names), key=lambda d: -d.confidence):
        overlapping = (d.name for d in detections if compute_box_iou(item.box, d.box) > 0.6)
        if not nouns.has_same_class(name := nouns.normalize_name(item.name), overlapping):
            detections.append(replace(item, name=name))
    boxes = tuple((detection.name, detection.box) for detection in detections)
    [scene] = embed_scenes({photo_id: image}, tools)
    return replace(scene, description=description.text, detections=boxes), detections


def _select_detections(
    detections: Sequence[Detection], image_area: int
) -> list[tuple[Detection, list[Box]]]:
    """Return clusters with their member boxes: large and confident first, and new classes first."""
    selected: list[tuple[int, Detection]] = []
    class_counts: Counter[str] = Counter()
    for item in sorted(detections, key=lambda d: -(d.confidence**8) * compute_box_area(d.box)):
        # A table that fills the frame is background, but a person who fills it has garments.
        max_fraction = np.inf if nouns.is_person(item.name) else _MAX_AREA_FRACTION
        if (
            item.confidence >= _MIN_CONFIDENCE
            and MIN_AREA_FRACTION <= compute_box_area(item.box) / image_area <= max_fraction
            and not nouns.is_background(item.name)
            and not any(_is_duplicate(item, other) for other in detections)
            and class_counts[item.name] < _MAX_PER_CLASS
        ):
            selected.append((class_counts[item.name], item))
            class_counts[item.name] += 1
    clusters: dict[Box, tuple[Detection, list[Box]]] = {}
    for _, item in sorted(selected, key=lambda pair: pair[0]):
        members = _find_cluster(item, detections, image_area)
        box = geometry.compute_enclosing_box(members)
        clusters.setdefault(box, (replace(item, box=box), members))
    return list(clusters.values())


def _is_duplicate(item: Detection, other: Detection) -> bool:
    is_part = item.name == other.name and compute_covered_fraction(item.box, other.box) > 0.9
    is_same_object = is_part or compute_box_iou(item.box, other.box) > 0.8
    return is_same_object and other.confidence > item.confidence


def _find_cluster(item: Detection, detections: Sequence[Detection], image_area: int) -> list[Box]:
    """Adjacent instances of a class are occluded together, since each would reveal the others."""
    boxes = [other.box for other in detections if other.name == item.name]
    extent = compute_box_area(geometry.compute_enclosing_box(boxes))
    is_compact = extent < min(0.5 * image_area, 3 * sum(map(compute_box_area, boxes)))
    # The bags of two people are two objects, however close the people are.
    people = [other.box for other in detections if nouns.is_person(other.name)]
    is_carried = any(compute_covered_fraction(b, person) > 0.5 for b in boxes for person in people)
    is_cluster = is_compact and not is_carried and len(boxes) <= _MAX_CLUSTER_SIZE
    return boxes if is_cluster else [item.box]


def _segment_detections(
    classifier: ZeroShotClassifier, encoded: object, tools: Toolkit, limit: int, has_color: bool
) -> Iterator[LabelCandidate]:
    """Yield up to `limit` detected objects, and garments, which a closed vocabulary lacks."""
    image_area = classifier.image.width * classifier.image.height
    is_open_vocabulary = tools.detector.open_vocabulary
    find_garments = has_color and tools.embedder.supports_images and not is_open_vocabulary
    clusters = _select_detections(classifier.detections, image_area)[:limit]
    prompts = [MaskPrompt(box=box) for _, members in clusters for box in members]
    masks = iter(tools.segmenter.segment(encoded, prompts) if prompts else ())
    for item, members in clusters:
        pixels = np.logical_or.reduce([next(masks)[0] for _ in members])
        region = clean_region(pixels, item.confidence, within=item.box)
        # A mask that misses much of the box would leave part of the object visible.
        if region is None or compute_box_iou(region.box, item.box) < 0.5:
            continue
        # An open-vocabulary detector scores lower, and its names come from the helper.
        confidence = max(item.confidence, HIGH_CONFIDENCE if is_open_vocabulary else 0)
        if not nouns.is_person(item.name):
            thresholds = classifier.verify_label(item.name, region, confidence)
            parents = classifier.list_described_parents(item.name) if thresholds else ()
            yield LabelCandidate(region, thresholds | dict.fromkeys(parents, LIKELY), "detector")
        elif confidence >= HIGH_CONFIDENCE:
            yield LabelCandidate(region, {item.name: ANY}, "detector")
            if find_garments and compute_box_area(region.box) >= _MIN_PERSON_FRACTION * image_area:
                parts = segment_person_parts(encoded, region, tools)
                yield from classifier.classify_garments(parts, region)


def _segment_sole_subject(
    classifier: ZeroShotClassifier, encoded: object, tools: Toolkit
) -> Iterator[LabelCandidate]:
    """The only thing on a uniform background is the main object that the helper has named."""
    boxes, description = find_foreground_boxes(classifier.image), classifier.description
    subject = description.names[0] if description.names else ""
    is_described = set(stems(subject)) <= set(stems(description.text))
    is_object = not (nouns.is_background(subject) or nouns.is_person(subject))
    if len(boxes) == 1 and is_described and is_object and not classifier.is_medium(subject):
        for region in segment_regions(encoded, tools, [MaskPrompt(box=boxes[0])]):
            yield LabelCandidate(region, {subject: LIKELY})


def _needs_more_objects(objects: Sequence[PhotoObject], description: SceneDescription) -> bool:
    names = {item.name for item in objects}
    subject = description.names[0] if description.names else "background"
    has_subject = nouns.has_same_class(subject, names) or nouns.is_background(subject)
    return len([n for n in names if not nouns.is_person(n)]) < _MIN_CLASS_COUNT or not has_subject


def _classify_regions(
    regions: Sequence[Region], classifier: ZeroShotClassifier
) -> list[LabelCandidate]:
    """Label `regions` with CLIP, the most confident and largest first."""
    results = [(*classifier.classify_region(region), region) for region in regions]
    results.sort(key=lambda result: -result[0] * result[2].pixels.mean() ** 0.25)
    return [LabelCandidate(region, thresholds) for _, thresholds, region in results]


def _select_new_classes(
    objects: Sequence[PhotoObject], existing: Sequence[PhotoObject]
) -> list[PhotoObject]:
    """Drop the parts and surroundings of an object, which are often labeled as the object."""
    selected: list[PhotoObject] = []
    for item in objects:
        is_repeat = nouns.has_same_class(item.name, (o.name for o in (*existing, *selected)))
        is_nested = any(geometry.compute_containment(item.box, o.box) > 0.8 for o in selected)
        if not (is_repeat or is_nested):
            selected.append(item)
    return selected[:_MAX_REGIONS]


def _create_object(photo_id: str, name: str, candidate: LabelCandidate) -> PhotoObject:
    box, mask = candidate.region.box, geometry.pack_mask(candidate.region.pixels)
    object_id, confidence = hash_json(photo_id, name, box), round(candidate.region.quality, 3)
    return PhotoObject(object_id, photo_id, name, box, mask, confidence, candidate.source)
