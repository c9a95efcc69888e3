"""Classify pixels into basic colors, and detect monochrome images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from ..lexicon.colors import ACHROMATIC_COLORS, COLORS

type _Floats = NDArray[np.float64]

# The gray levels (0 to 255) that an object of each color can have in a photo.
_GRAY_LEVELS = {
    "black": (0, 75),
    "white": (140, 255),
    "gray": (50, 200),
    "red": (25, 150),
    "orange": (85, 205),
    "yellow": (115, 250),
    "green": (15, 235),
    "blue": (10, 240),
    "purple": (15, 200),
    "pink": (100, 240),
    "brown": (15, 160),
}
# Pairs of colors whose boundary varies between observers.
_ADJACENT_COLORS = (
    *({"black", "gray"}, {"gray", "white"}, {"red", "orange"}, {"red", "pink"}),
    *({"orange", "yellow"}, {"orange", "brown"}, {"pink", "purple"}),
)
# Lightness offset, chroma factor and hue offset that a change of lighting or observer can cause.
_PERTURBATIONS = ((10, 1, 0), (-10, 1, 0), (0, 1.6, 0), (0, 0.6, 0), (0, 1, 14), (0, 1, -14))
_MAX_PIXELS = 20_000
_MIN_PRESENT_FRACTION, _MIN_CHROMATIC_FRACTION = 0.08, 0.33


@dataclass(frozen=True, slots=True)
class Palette:
    """The distribution of basic colors in a set of pixels."""

    fractions: Mapping[str, float]  # The dominant color first.
    similar_colors: frozenset[str]  # What the dominant color becomes under a perturbation.
    gray_level: float

    @property
    def dominant_color(self) -> str:
        return next(iter(self.fractions))

    @property
    def is_uniform(self) -> bool:
        (color, fraction), *others = self.fractions.items()
        if color in ACHROMATIC_COLORS:
            return fraction >= 0.55
        return sum(f for other, f in others if other not in ACHROMATIC_COLORS) < fraction / 2

    def supports_color(self, color: str) -> bool:
        """Return whether enough pixels are `color`, counting adjacent colors at half weight."""
        adjacent = sum(f for c, f in self.fractions.items() if {color, c} in _ADJACENT_COLORS)
        fraction = self.fractions.get(color, 0.0)
        # A green stripe makes a bus green, but shadows and tires do not make it black.
        threshold = 0.4 if color in ACHROMATIC_COLORS else 0.15
        return fraction + min(fraction, adjacent / 2) >= threshold

    def replace_dominant_color(self, color: str) -> Self:
        """Return a copy in which `color` is dominant."""
        return replace(self, fractions={color: self.fractions[color], **self.fractions})

    def is_absent(self, color: str) -> bool:
        """Return whether `color` is rare and clearly distinct from the dominant color."""
        is_close = color in self.similar_colors or {color, self.dominant_color} in _ADJACENT_COLORS
        return self.fractions.get(color, 0) < _MIN_PRESENT_FRACTION and not is_close

    def is_valid_confounder(self, color: str) -> bool:
        """Return whether `color` is absent, yet consistent with the gray level."""
        low, high = _GRAY_LEVELS[color]
        return self.is_absent(color) and low <= self.gray_level <= high


def extract_palette(image: Image, mask: NDArray[np.bool_] | None = None) -> Palette:
    """Return the palette of the pixels of `image` inside `mask`, or of all pixels."""
    from scipy.ndimage import binary_erosion

    pixels = np.asarray(image.convert("RGB"))
    if mask is not None:
        interior = binary_erosion(mask, iterations=2)  # Edge pixels blend with the background.
        pixels = pixels[interior if interior.sum() > mask.sum() / 3 else mask]
    pixels = pixels.reshape(-1, 3)
    pixels = pixels[:: len(pixels) // _MAX_PIXELS + 1]
    coordinates = _convert_to_lch(pixels)
    labels = _classify_pixels(*coordinates)
    counts = np.bincount(labels, minlength=len(COLORS))
    order = np.argsort(-counts, kind="stable")
    # Shadows, tires and windows are achromatic on an object of any color: a red bus is still red.
    chromatic = next(index for index in order if COLORS[index] not in ACHROMATIC_COLORS)
    if counts[chromatic] >= _MIN_CHROMATIC_FRACTION * len(labels):
        order = np.array([chromatic, *order[order != chromatic]])
    lightness, chroma, hue = (values[labels == order[0]] for values in coordinates)
    similar: set[str] = set()
    for offset, factor, angle in _PERTURBATIONS:
        perturbed = _classify_pixels(lightness + offset, chroma * factor, (hue + angle) % 360)
        similar.update(COLORS[i] for i in np.flatnonzero(np.bincount(perturbed) > 0.3 * len(hue)))
    fractions = {COLORS[i]: float(counts[i] / len(labels)) for i in order if counts[i]}
    return Palette(fractions, frozenset(similar), float(np.median(pixels @ (0.299, 0.587, 0.114))))


def classify_image(image: Image) -> NDArray[np.str_]:
    """Return the basic color of each pixel of the RGB `image`."""
    labels = _classify_pixels(*_convert_to_lch(np.asarray(image).reshape(-1, 3)))
    return np.array(COLORS)[labels].reshape(image.height, image.width)


def is_monochrome(image: Image, percentile: float = 99.8) -> bool:
    """Return whether lightness predicts the tint of `percentile`% of `image`, as in sepia."""
    thumbnail = image.convert("RGB").reduce(max(1, max(image.size) // 160))
    lightness, chroma, hue = _convert_to_lch(np.asarray(thumbnail).reshape(-1, 3))
    tint = chroma * np.exp(1j * np.radians(hue))
    powers = np.vander(lightness / 100, 4)
    residual = np.abs(tint - powers @ np.linalg.lstsq(powers, tint)[0])
    return bool(np.percentile(residual, percentile) < 7 and np.percentile(chroma, percentile) < 35)


def _convert_to_lch(pixels: NDArray[np.uint8]) -> tuple[_Floats, _Floats, _Floats]:
    """Return CIELAB lightness and chroma, and the HSV hue, which separates blue from purple."""
    from skimage.color import rgb2hsv, rgb2lab

    lab = rgb2lab(pixels[None])[0]
    return lab[:, 0], np.hypot(lab[:, 1], lab[:, 2]), rgb2hsv(pixels[None])[0, :, 0] * 360


def _classify_pixels(lightness: _Floats, chroma: _Floats, hue: _Floats) -> NDArray[np.intp]:
    # Light surfaces take more tint from the illuminant, so their chroma threshold is higher.
    is_achromatic = chroma < 10 + 0.07 * lightness
    is_reddish = (hue >= 338) | (hue < 13)
    rules = (
        ("black", (lightness < 9) | (is_achromatic & (lightness < 24))),
        ("white", is_achromatic & (lightness > 72)),
        ("gray", is_achromatic),
        ("pink", is_reddish & (lightness > 56) & (chroma < 58)),
        ("brown", (hue < 13) & (chroma < 24)),
        ("red", is_reddish | ((hue < 17) & (chroma > 40) & (lightness < 52))),
        ("orange", (hue < 40) & (chroma > 46) & (lightness > 47)),
        ("brown", (hue < 40) | ((hue < 54) & ((lightness < 52) | (chroma < 30)))),
        ("yellow", (hue < 66) & (lightness >= 52)),
        ("green", hue < 176),
        ("blue", hue < 252),
        ("purple", (hue < 295) | ((lightness < 40) & (hue < 328))),
        ("red", lightness < 38),
    )
    indexes = [COLORS.index(color) for color, _ in rules]
    return np.select([condition for _, condition in rules], indexes, COLORS.index("pink"))
