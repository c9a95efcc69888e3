"""Perceptual hashes, and the detection of near-duplicates: bursts, resizes, light crops and edits.

A perceptual hash is a 24 x 24 grayscale copy. Low-frequency descriptors, compared in batched matrix
products, propose a few pairs for each photo. Only those are aligned and compared by their edges.
"""

import hashlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image

from ..limits import STORED_SIDE, THUMBNAIL_SIDE
from ..types.photo import Photo
from .decode import downscale_image

_SIDE = 24
_REENCODING_TOLERANCE = 6  # Gray levels. Re-encoding changes a hash by less; retouching, by more.
_PADDING_TOLERANCE, _JPEG_BLOCK_SIZE = 12, 8
_MIN_CONTRAST = 1.0  # Gray levels. Blank images have nothing to compare.
_MIN_DESCRIPTOR_SIMILARITY = 0.7
# An image of one or two lines aligns with many others, so it needs a higher correlation.
_EDGE_COVERAGE, _MIN_EDGE_CORRELATION = (0.15, 0.55), (0.93, 0.72)
_CANDIDATE_COUNT, _BATCH_SIZE, _FREQUENCY_COUNT = 3, 128, 6
# Where a duplicate may lie in an image: half width, half height, center x and y, from -1 to 1.
_CROPS = np.array(
    [
        (1, 1, 0, 0),
        (-1, 1, 0, 0),  # Mirrored.
        (0.8, 0.8, 0, 0),
        *[(0.87, 0.87, x, y) for x in (-0.13, 0.13) for y in (-0.13, 0.13)],
        (0.7, 1, 0, 0),  # Cropped to a square, or to a banner.
        (1, 0.7, 0, 0),
    ],
    dtype=np.float32,
)
_ALIGNMENT_STEPS = 5
_MAX_WARP_CHANGE = 0.3  # From the initial warp. With more freedom, unrelated images align.
_MARGIN = 2  # Excluded from the template, since a shift moves it out of the frame.
_INNER = _SIDE - 2 * _MARGIN
_AXIS = np.linspace(-1, 1, 2 * _SIDE + 1, dtype=np.float32)[1::2][_MARGIN:-_MARGIN]
_GRID = np.stack([*np.meshgrid(_AXIS, _AXIS), np.ones((_INNER,) * 2, np.float32)]).reshape(3, -1)


def compute_perceptual_hash(image: Image.Image) -> str:
    """Return a small grayscale copy of `image`, in base64."""
    gray = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return b64encode(gray.tobytes()).decode()


def _decode_hash(perceptual_hash: str) -> np.ndarray:
    return np.frombuffer(b64decode(perceptual_hash), np.uint8)


def is_image_of_photo(photo: Photo, jpeg: bytes) -> bool:
    """Return whether `jpeg` is the image of `photo`. Format 1 stored only a perceptual hash."""
    if photo.image_hash:
        return hashlib.sha256(jpeg).hexdigest() == photo.image_hash
    return _matches_hash(jpeg, (photo.width, photo.height), photo.perceptual_hash)


def is_same_image(jpeg: bytes, expected: bytes) -> bool:
    """Return whether `jpeg` shows the same as `expected`, allowing for another JPEG encoder."""
    if jpeg == expected:
        return True
    with Image.open(BytesIO(expected)) as image:
        expected_hash = compute_perceptual_hash(downscale_image(image, THUMBNAIL_SIDE))
        return _matches_hash(jpeg, image.size, expected_hash)


def _matches_hash(jpeg: bytes, size: tuple[int, int], expected_hash: str) -> bool:
    try:
        with Image.open(BytesIO(jpeg), formats=["JPEG"]) as image:
            if image.size != size or max(size) > STORED_SIDE:
                return False
            actual_hash = compute_perceptual_hash(downscale_image(image, THUMBNAIL_SIDE))
    except (OSError, Image.DecompressionBombError):
        return False
    difference = _decode_hash(actual_hash).astype(int) - _decode_hash(expected_hash)
    return bool(np.abs(difference).max() <= _REENCODING_TOLERANCE)


def remove_padding(image: Image.Image) -> Image.Image:
    """Crop from `image` the uniform bands that frame it or pad it to a square."""
    gray = np.asarray(image.convert("L"), dtype=np.int16)
    is_content = np.abs(gray - gray[0, 0]) > _PADDING_TOLERANCE
    top = _measure_padding(is_content)
    left = _measure_padding(is_content[top : image.height - top].T)
    top = top or _measure_padding(is_content[:, left : image.width - left])
    return image.crop((left, top, image.width - left, image.height - top))


def _measure_padding(is_content: np.ndarray) -> int:
    """Padding is equal on both sides and ends in a straight edge, which a plain sky does not."""
    fractions = is_content.mean(axis=1)
    sides = (fractions, fractions[::-1])
    width = min(int((side > 0.02).argmax()) for side in sides)
    # JPEG blurs an edge over a block.
    edge_fraction = max(side[width:][:_JPEG_BLOCK_SIZE].max() for side in sides)
    return width if width > 2 and edge_fraction > 0.4 and 2 * width < len(fractions) - 4 else 0


def find_near_duplicates(photos: Iterable[Photo]) -> list[list[str]]:
    """Return the ids in each cluster of near-duplicate `photos`, independent of their order."""
    pairs = frozenset((photo.id, photo.perceptual_hash) for photo in photos)
    return [list(cluster) for cluster in _find_clusters(pairs)]


@lru_cache(maxsize=2)  # An estimate, a run and its results each ask for the same photos.
def _find_clusters(hash_pairs: frozenset[tuple[str, str]]) -> list[list[str]]:
    hashes = {
        photo_id: gray
        for photo_id, text in hash_pairs
        if (gray := _decode_hash(text)).size == _SIDE**2 and gray.std() >= _MIN_CONTRAST
    }
    ids = sorted(hashes)
    images = np.array([hashes[photo_id] for photo_id in ids], np.uint8).reshape(-1, _SIDE, _SIDE)
    descriptors = _compute_descriptors(images, _CROPS[:1])[:, 0]
    labels = pending = np.arange(len(ids))
    # A matched photo is searched again outside its cluster, so a long burst becomes one cluster.
    while pending.size:
        pairs = []
        for start in range(0, len(pending), _BATCH_SIZE):
            pairs += _find_pairs(pending[start : start + _BATCH_SIZE], images, descriptors, labels)
        labels, pending = _merge_clusters(labels, pairs), np.unique(pairs)
    clusters = defaultdict(list)
    for photo_id, label in zip(ids, labels, strict=True):
        clusters[label].append(photo_id)
    return [cluster for cluster in clusters.values() if len(cluster) > 1]


def _build_cosine_basis(half_side: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return cosines over each crop's extent on one axis, indexed by crop, frequency and pixel."""
    position = (np.linspace(-1, 1, 2 * _SIDE + 1)[1::2] - center[:, None]) / half_side[:, None]
    window = np.clip((1 - np.abs(position)) * np.abs(half_side[:, None]) * _SIDE / 2 + 0.5, 0, 1)
    window = window[:, None]
    basis = np.cos(np.pi * np.arange(_FREQUENCY_COUNT)[:, None] * (position[:, None] + 1) / 2)
    basis[:, 1:] -= (basis * window).sum(2, keepdims=True)[:, 1:] / window.sum(2, keepdims=True)
    return (basis * window).astype(np.float32)


def _compute_descriptors(images: np.ndarray, crops: np.ndarray) -> np.ndarray:
    """Return a unit vector for each image and crop, robust to small shifts and changes of tone."""
    x_basis, y_basis = (_build_cosine_basis(*crops[:, axis::2].T) for axis in (0, 1))
    spectra = y_basis @ images[:, None] @ x_basis.transpose(0, 2, 1)
    # Unweighted, "bright above and dark below" would make most outdoor photos similar.
    weights = np.hypot(*np.indices((_FREQUENCY_COUNT, _FREQUENCY_COUNT), dtype=np.float32))
    vectors = (spectra * weights).reshape(len(images), len(crops), _FREQUENCY_COUNT**2)
    return vectors / (np.linalg.norm(vectors, axis=2, keepdims=True) + 1e-6)


def _find_pairs(
    batch: np.ndarray, images: np.ndarray, descriptors: np.ndarray, labels: np.ndarray
) -> list[tuple[int, int]]:
    """Return index pairs of an image in `batch` and a near-duplicate outside its cluster."""
    same_cluster = np.flatnonzero(labels[batch, None] == labels)
    nearest = np.empty((len(batch), len(_CROPS)), int)
    scores = np.empty(nearest.shape)
    for index, queries in enumerate(_compute_descriptors(images[batch], _CROPS).transpose(1, 0, 2)):
        similarity = queries @ descriptors.T
        similarity.put(same_cluster, -1)
        nearest[:, index] = similarity.argmax(axis=1)
        scores[:, index] = similarity[np.arange(len(batch)), nearest[:, index]]
    cutoff = np.sort(scores, axis=1)[:, [-_CANDIDATE_COUNT]]
    rows, crops = np.nonzero(scores >= np.maximum(cutoff, _MIN_DESCRIPTOR_SIMILARITY))
    first, second = batch[rows], nearest[rows, crops]
    correlation = _correlate_edges(images[first], images[second], _CROPS[crops])
    coverage = _compute_edge_coverage(images[second])
    is_duplicate = correlation >= np.interp(coverage, _EDGE_COVERAGE, _MIN_EDGE_CORRELATION)
    return list(zip(first[is_duplicate], second[is_duplicate], strict=True))


def _merge_clusters(labels: np.ndarray, pairs: list[tuple[int, int]]) -> np.ndarray:
    if not pairs:
        return labels
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs)), labels[np.array(pairs).T]), shape=(len(labels),) * 2)
    return connected_components(graph, directed=False)[1][labels]


def _correlate_edges(images: np.ndarray, templates: np.ndarray, crops: np.ndarray) -> np.ndarray:
    """Align each template in its image by Lucas-Kanade, from its crop, and correlate the edges."""
    initial = np.zeros((len(images), 2, 3), np.float32)
    initial[:, [0, 1, 0, 1], [0, 1, 2, 2]] = crops
    templates = _standardize_images(templates[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].astype("f4"))
    gradients = np.stack(np.gradient(templates, 2 / _SIDE, axis=(2, 1)), 1)
    jacobian = (gradients.reshape(-1, 2, 1, _INNER**2) * _GRID).reshape(-1, 6, _INNER**2)
    hessian = jacobian @ jacobian.transpose(0, 2, 1) + np.eye(6, dtype=np.float32)
    solver = np.linalg.inv(hessian) @ jacobian
    warps = initial
    for _ in range(_ALIGNMENT_STEPS):
        residuals = _standardize_images(_warp_images(images, warps)) - templates
        step = warps[:, :, :2] @ (solver @ residuals.reshape(-1, _INNER**2, 1)).reshape(-1, 2, 3)
        warps = np.clip(warps - step, initial - _MAX_WARP_CHANGE, initial + _MAX_WARP_CHANGE)
    aligned = _warp_images(images, warps)
    vertical, horizontal = (
        _standardize_images(np.diff(aligned, axis=axis))
        * _standardize_images(np.diff(templates, axis=axis))
        for axis in (1, 2)
    )
    # Any two horizons correlate vertically, so the lower correlation decides.
    return np.minimum(vertical.mean(axis=(1, 2)), horizontal.mean(axis=(1, 2)))


def _compute_edge_coverage(images: np.ndarray) -> np.ndarray:
    """Estimate the fraction of each image over which its edges are spread."""
    magnitude = np.hypot(*np.gradient(images.astype(np.float32), axis=(1, 2)))
    return magnitude.mean(axis=(1, 2)) ** 2 / (magnitude**2).mean(axis=(1, 2))


def _standardize_images(images: np.ndarray) -> np.ndarray:
    centered = images - images.mean(axis=(1, 2), keepdims=True)
    return centered / (np.sqrt((centered**2).mean(axis=(1, 2), keepdims=True)) + 1e-6)


def _warp_images(images: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Sample each image on the grid under its affine warp, with bilinear interpolation."""
    points = np.clip((warps @ _GRID + 1) * (_SIDE / 2) - 0.5, 0, _SIDE - 1.001)
    floor = np.floor(points)
    dx, dy = (points - floor).transpose(1, 0, 2)
    top_left = (floor[:, 1] * _SIDE + floor[:, 0]).astype(int)
    top_left += np.arange(len(images))[:, None] * _SIDE**2
    upper, lower = (
        images.take(index) * (1 - dx) + images.take(index + 1) * dx
        for index in (top_left, top_left + _SIDE)
    )
    return (upper * (1 - dy) + lower * dy).reshape(-1, _INNER, _INNER)
