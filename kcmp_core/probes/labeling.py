"""Label regions with CLIP. A label needs agreement among the detector, CLIP and the helper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from PIL.Image import Image

from ..imaging.geometry import compute_box_iou
from ..imaging.views import crop_masked_object, crop_to_square
from ..lexicon import nouns
from ..protocols import Detection, Embedder, MaskPrompt, Toolkit
from ..text import split_words
from .helpers.base import SceneDescription
from .regions import Region, deduplicate_regions, segment_regions
from .zero_shot import Vector, compute_name_probabilities

# Thresholds on the helper's probability that a class is present. Weak evidence needs a high one.
ANY, POSSIBLE, LIKELY, CERTAIN = 0.0, 0.3, 0.7, 0.85
HIGH_CONFIDENCE, _VERY_HIGH_CONFIDENCE = 0.9, 0.97  # Of the detector.
_CLIP_HIGH, _CLIP_LOW = 0.5, 0.1  # CLIP's probability of a class.
_BODY_PARTS = ("face", "head", "hair", "arm", "hand", "bare leg", "bare chest")
_NON_SCENERY = ("mountain", "rock", "tree", "building", "person", "animal", "object", "snow")
_HEADWEAR = ("hat", "helmet")
_TOPS = ("shirt", "jacket", "sweater", "dress", "wetsuit")
_LEGWEAR = ("pants", "shorts", "skirt")
_PERSON_PARTS = (*_HEADWEAR, *_TOPS, *_LEGWEAR, *_BODY_PARTS, "shoe", "sock", "scarf", "bag")
_GARMENT_HEIGHTS = (0.04, 0.3, 0.45, 0.62, 0.8)  # Fractions of a person's height, from the top.
_MIN_GARMENT_FRACTION = 0.002  # Of the image.

type Thresholds = dict[str, float]  # Labels in order of preference, each with its threshold.


@dataclass(frozen=True, slots=True)
class LabelCandidate:
    """A region whose labels await confirmation by the helper."""

    region: Region
    thresholds: Thresholds
    source: Literal["detector", "region"] = "region"

    def select_confirmed_name(self, presence: Mapping[str, float]) -> str | None:
        """Return the first label whose probability in `presence` reaches its threshold."""
        return next((n for n, t in self.thresholds.items() if presence.get(n, ANY) >= t), None)


@dataclass(frozen=True)
class ZeroShotClassifier:
    """Proposes labels for the regions of one image."""

    image: Image
    embedder: Embedder
    description: SceneDescription
    detections: Sequence[Detection]

    @cached_property
    def _described_names(self) -> list[str]:
        return [name for name in self.description.names if not self.is_medium(name)]

    def is_medium(self, name: str) -> bool:
        """CLIP and the helper both classify any part of a painting as a painting."""
        prefix = " ".join(self.description.text.split()[:6])
        return nouns.is_same_class(name, "painting") and "painting" in nouns.find_mentions(prefix)

    def verify_label(self, name: str, region: Region, confidence: float) -> Thresholds:
        """Cross-check the `name` that another model gave `region` with `confidence`."""
        if self.is_medium(name):
            return {}
        if not self.embedder.supports_images:
            return {name: POSSIBLE}
        scores = self._classify_crop(crop_to_square(self.image, region.box), [name])
        probability, top = _sum_class_probability(name, scores), next(iter(scores))
        rank = next((i for i, n in enumerate(scores) if nouns.is_same_class(n, name)), len(scores))
        is_confident, thresholds = confidence >= HIGH_CONFIDENCE, {}
        if is_confident and rank <= 2:
            thresholds[name] = ANY if probability >= _CLIP_HIGH else POSSIBLE
        elif confidence >= _VERY_HIGH_CONFIDENCE or rank <= (12 if is_confident else 1):
            thresholds[name] = LIKELY

        # CLIP may describe an overlapping object: the box of a cart is mostly its horse.
        neighbors = [d.name for d in self.detections if compute_box_iou(d.box, region.box)]
        is_clear = _sum_class_probability(top, scores) >= _CLIP_HIGH and _is_object(top)
        if not is_clear or nouns.has_same_class(top, neighbors):
            return thresholds
        # A closed-vocabulary detector labels a deer as a cow, and a watch as a clock.
        if probability < _CLIP_LOW and nouns.has_common_parent(top, name):
            return {top: LIKELY}
        if probability < _CLIP_LOW and nouns.has_same_class(top, self._described_names):
            return {top: LIKELY} | thresholds
        return thresholds | {top: thresholds.get(top, CERTAIN)}

    def list_described_parents(self, name: str) -> list[str]:
        """The helper may deny a detected "handbag", and yet describe and confirm a "bag"."""
        entry, words = nouns.find_entry(name), split_words(self.description.text)
        return [word for word in words if entry and word in entry.parents]

    def classify_region(self, region: Region) -> tuple[float, Thresholds]:
        """Return a ranking score and the labels for a `region` that no detector found."""
        scores = self._classify_crop(crop_masked_object(self.image, region.pixels, region.box), [])
        top_three = list(scores)[:3]
        for name in filter(_is_object, self._described_names):
            probability = _sum_class_probability(name, scores)
            if nouns.has_same_class(name, top_three) and probability >= 1.5 * _CLIP_LOW:
                return probability, {name: LIKELY}
        probability = _sum_class_probability(top_three[0], scores)
        is_clear = probability >= _CLIP_HIGH and _is_object(top_three[0])
        return (probability / 2, {top_three[0]: CERTAIN}) if is_clear else (0.0, {})

    def classify_scenery(self, region: Region) -> Thresholds:
        """Return the label of a large `region` such as the sky, if it has one."""
        if not self.embedder.supports_images:
            return {}
        (name, probability), *_ = self._score_names(region, nouns.SCENERY + _NON_SCENERY).items()
        return {name: CERTAIN} if name in nouns.SCENERY and probability > POSSIBLE else {}

    def classify_garments(self, parts: Sequence[Region], person: Region) -> list[LabelCandidate]:
        """Label at most one hat, top and legwear among the `parts` of `person`."""
        _, top, _, bottom = person.box
        garments: dict[tuple[str, ...], LabelCandidate] = {}
        for region in parts:
            start, end = ((y - top) / (bottom - top) for y in region.box[1::2])
            is_on_head = start < 0.05 and end < 0.6
            fits = {_HEADWEAR: is_on_head, _TOPS: start < 0.6, _LEGWEAR: start > 0.3}
            scores = self._score_names(region, _PERSON_PARTS)
            group = max(fits, key=lambda names: sum(scores[name] for name in names))
            probability = sum(scores[name] for name in group)
            if probability > 0.5 and fits[group] and group not in garments:
                thresholds = {  # CLIP mistakes dark hair for a hat.
                    name: POSSIBLE if score > 0.5 and group != _HEADWEAR else LIKELY
                    for name, score in scores.items()
                    if name in group and score > 0.1 * probability
                }
                garment = replace(region, quality=person.quality)
                garments[group] = LabelCandidate(garment, thresholds, "detector")
        return list(garments.values())

    def _score_names(self, region: Region, names: Sequence[str]) -> dict[str, float]:
        crop = crop_masked_object(self.image, region.pixels, region.box)
        vector = self.embedder.embed_images([crop])[0]
        return compute_name_probabilities(self.embedder, vector, names)

    def _classify_crop(self, crop: Image, extra_names: Sequence[str]) -> dict[str, float]:
        vector = self.embedder.embed_images([crop])[0]
        names = [entry.name for entry in nouns.load_entries() if not self.is_medium(entry.name)]
        names += (*nouns.BACKGROUNDS, *_BODY_PARTS)
        names += (n for n in (*self._described_names, *extra_names) if not self._is_text(n, vector))
        return compute_name_probabilities(self.embedder, vector, names)

    def _is_text(self, name: str, vector: Vector) -> bool:
        """CLIP and the helper both read, so they would confirm any word written in the image."""
        if nouns.find_entry(name):
            return False
        labels = [name, f'word "{name}" in writing']
        return compute_name_probabilities(self.embedder, vector, labels)[name] < 0.4


def segment_person_parts(encoded: object, person: Region, tools: Toolkit) -> list[Region]:
    """Return the regions inside `person` that may be garments, and so have a single color."""
    rows = np.flatnonzero(person.pixels.any(axis=1))

    def get_point(height_fraction: float, is_foreground: bool) -> tuple[int, int, bool]:
        y = int(rows[int(height_fraction * rows.size)])
        columns = np.flatnonzero(person.pixels[y])
        # Off center, to avoid a zipper or the gap between the legs.
        return int(columns[int(0.38 * columns.size)]), y, is_foreground

    def is_part(region: Region) -> bool:
        overlap = (region.pixels & person.pixels).sum()
        min_overlap = max(0.8 * region.pixels.sum(), _MIN_GARMENT_FRACTION * region.pixels.size)
        return bool(overlap > min_overlap and 0.04 < overlap / person.pixels.sum() < 0.8)

    prompts = [MaskPrompt((get_point(height, True),)) for height in _GARMENT_HEIGHTS]
    # Background points on the head and the feet keep SAM from selecting the whole person.
    head, feet = get_point(0.08, False), get_point(0.97, False)
    prompts.append(MaskPrompt((get_point(0.4, True), head, feet)))
    prompts.append(MaskPrompt((get_point(0.65, True), head)))
    parts = filter(is_part, segment_regions(encoded, tools, prompts))
    return deduplicate_regions(sorted(parts, key=lambda region: -region.quality))


def _sum_class_probability(name: str, scores: Mapping[str, float]) -> float:
    return sum(score for other, score in scores.items() if nouns.is_same_class(other, name))


def _is_object(name: str) -> bool:
    return not (nouns.is_background(name) or nouns.is_person(name) or name in _BODY_PARTS)
