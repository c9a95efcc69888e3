"""Propose and clean segmentation masks without a detector."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image, fromarray

from ..imaging import geometry
from ..imaging.geometry import MaskArray, compute_box_area, compute_box_iou, pad_box
from ..lexicon.colors import ACHROMATIC_COLORS
from ..protocols import MaskPrompt, Toolkit
from ..types.photo import Box
from .palette import classify_image, extract_palette

MIN_AREA_FRACTION = 0.0015  # Of the image: about 20 x 20 px at an input size of 512 px.
_GRID = (0.2, 0.4, 0.6, 0.8)
_WINDOWS = ((0.2, 0.8), (0.03, 0.55), (0.45, 0.97))
_MAX_OBJECT_REGIONS, _MAX_SCENERY_REGIONS = 8, 3
_MIN_SCENERY_FRACTION = 0.06
_MIN_MASK_QUALITY = 0.5
_BACKGROUND_TOLERANCE = 24  # Per channel, of 255.
_MIN_PATCH_FILL, _MIN_PATCH_FRACTION = 0.5, 0.005  # Of its box, and of the image.
# Brown and pink may be skin, gray may be shade, and red is the color of a probe's box.
_CLEAR_COLORS = ("orange", "yellow", "green", "blue", "purple")


@dataclass(frozen=True, slots=True)
class Region:
    """An unlabeled mask, with its bounding box and its confidence score."""

    pixels: MaskArray
    box: Box
    quality: float


def clean_region(pixels: MaskArray, quality: float, within: Box | None = None) -> Region | None:
    """Remove small components of `pixels` and all outside `within`. None if too little remains."""
    from scipy.ndimage import label

    size = pixels.shape[1], pixels.shape[0]
    left, top, right, bottom = pad_box(within, max(size) // 100, size) if within else (0, 0, *size)
    components, _ = label(pixels[top:bottom, left:right])
    areas = np.bincount(components.ravel())
    areas[0] = 0
    cleaned = np.zeros_like(pixels)
    cleaned[top:bottom, left:right] = (areas > 0.05 * areas.max())[components]
    box = geometry.compute_bounding_box(cleaned)
    if box is None or compute_box_area(box) < MIN_AREA_FRACTION * pixels.size:
        return None
    return Region(cleaned, box, quality)


def propose_regions(
    image: Image, encoded: object, tools: Toolkit
) -> tuple[list[Region], list[Region]]:
    """Segment `image`, given as `encoded`, on a grid. Return object regions and scenery regions."""
    width, height = image.size
    points = [(0.5, 0.5), *((x, y) for y in _GRID for x in _GRID)]
    prompts = [MaskPrompt(((int(x * width), int(y * height), True),)) for x, y in points]
    # A point on a large object selects only a part of it, whereas a box selects all of it.
    windows = [(int(a * width), height // 8, int(b * width), height * 7 // 8) for a, b in _WINDOWS]
    prompts += [MaskPrompt(box=box) for box in (*windows, *find_foreground_boxes(image))]
    regions = [r for r in segment_regions(encoded, tools, prompts) if r.pixels.mean() > 0.003]
    regions.sort(key=lambda region: -region.quality * region.pixels.mean() ** 0.25)

    objects: list[Region] = []
    for region in regions:
        left, top, right, bottom = pad_box(region.box, max(image.size) // 50, image.size)
        edge_count = [left, top, width - right, height - bottom].count(0)
        is_object = edge_count < 3 and compute_box_area(region.box) < 0.85 * width * height
        # A part and its whole are both kept, since only a label can tell which is the object.
        if is_object and all(compute_box_iou(region.box, other.box) < 0.7 for other in objects):
            objects.append(region)
    low, high = _MIN_SCENERY_FRACTION, 1 - _MIN_SCENERY_FRACTION
    scenery = deduplicate_regions(r for r in regions if low < r.pixels.mean() < high)
    return objects[:_MAX_OBJECT_REGIONS], scenery[:_MAX_SCENERY_REGIONS]


def find_foreground_boxes(image: Image) -> list[Box]:
    """Find objects on a uniform background, such as a clear sky, where the grid may miss them."""
    from scipy.ndimage import find_objects, label

    step = max(1, min(image.size) // 128)
    pixels = np.asarray(image.convert("RGB").reduce(step), dtype=np.int16)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background = np.median(border, axis=0)
    if (np.abs(border - background).max(axis=1) < _BACKGROUND_TOLERANCE).mean() < 0.7:
        return []
    components, _ = label(np.abs(pixels - background).max(axis=2) >= _BACKGROUND_TOLERANCE)
    slices = find_objects(components)
    boxes = [(x.start * step, y.start * step, x.stop * step, y.stop * step) for y, x in slices]
    min_area = MIN_AREA_FRACTION * image.width * image.height
    return sorted((b for b in boxes if compute_box_area(b) > min_area), key=compute_box_area)[-4:]


def find_colored_region(image: Image) -> Region | None:
    """Return the patch of one color in `image` that is clearest, and then largest."""
    from scipy.ndimage import binary_opening, find_objects, label

    thumbnail = image.convert("RGB").reduce(max(1, max(image.size) // 160))
    colors, patches = classify_image(thumbnail), []
    for color in _CLEAR_COLORS:
        components, _ = label(binary_opening(colors == color))
        for index, box in enumerate(find_objects(components), 1):
            patch = components == index
            if patch[box].mean() >= _MIN_PATCH_FILL and patch.mean() >= _MIN_PATCH_FRACTION:
                patches.append(patch)
    ranking = []
    for patch in patches:
        similar_colors = extract_palette(thumbnail, patch).similar_colors
        if similar_colors.isdisjoint(ACHROMATIC_COLORS):
            ranking.append((len(similar_colors), -patch.sum(), patch))
    if not ranking:
        return None
    *_, best = min(ranking, key=lambda row: row[:2])
    return clean_region(np.asarray(fromarray(best).resize(image.size)), 1.0)


def segment_regions(encoded: object, tools: Toolkit, prompts: Sequence[MaskPrompt]) -> list[Region]:
    """Return the cleaned regions of sufficient quality that `prompts` select in `encoded`."""
    masks = tools.segmenter.segment(encoded, prompts)
    regions = (clean_region(mask, score) for mask, score in masks if score >= _MIN_MASK_QUALITY)
    return [region for region in regions if region]


def deduplicate_regions(regions: Iterable[Region]) -> list[Region]:
    """Drop each of `regions` that overlaps an earlier one by half of the smaller one's area."""
    distinct: list[Region] = []
    for region in regions:
        mask, others = region.pixels, (other.pixels for other in distinct)
        if all((mask & other).sum() < 0.5 * min(mask.sum(), other.sum()) for other in others):
            distinct.append(region)
    return distinct
