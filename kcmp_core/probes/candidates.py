"""The inputs and the uncalibrated output of probe building."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from PIL.Image import Image

from ..imaging.geometry import unpack_mask
from ..imaging.views import build_object_views, crop_to_square, render_view
from ..lexicon.nouns import normalize_name
from ..protocols import Embedder
from ..types.photo import Box, PhotoObject, Scene, View
from ..types.probe import UNNAMED_AREA, ProbeKind
from .palette import Palette, extract_palette
from .zero_shot import Vector


@dataclass(frozen=True)
class ProbeContext:
    """The object that a probe asks about, or the whole photo if `photo_object` is None."""

    photo_object: PhotoObject | None
    image: Image
    scene: Scene
    objects: Sequence[PhotoObject]
    embedder: Embedder
    check_color: bool = True  # Whether the helper must estimate the object's color.

    @property
    def id(self) -> str:
        return self.photo_object.id if self.photo_object else ""

    @property
    def name(self) -> str:
        return normalize_name(self.photo_object.name) if self.photo_object else "photo"

    @property
    def is_named(self) -> bool:
        """Whether a model can be asked about it by name. Otherwise only its pixels count."""
        return self.photo_object is not None and self.name != UNNAMED_AREA

    @property
    def box(self) -> Box:
        return self.photo_object.box if self.photo_object else (0, 0, *self.image.size)

    def get_view(self, kind: ProbeKind) -> View:
        """Return the view that a probe of `kind` shows."""
        item = self.photo_object
        return build_object_views(item)[kind] if item else View(self.scene.photo_id, "gray")

    @property
    def labeled_boxes(self) -> list[tuple[str, Box]]:
        """Every detection and every object of the photo."""
        return [*self.scene.detections, *((item.name, item.box) for item in self.objects)]

    @cached_property
    def palette(self) -> Palette:
        mask = unpack_mask(self.photo_object.mask) if self.photo_object else None
        return extract_palette(self.image, mask)

    @cached_property
    def object_embedding(self) -> Vector:
        """The embedding of the object's crop or, with a text-only embedder, of its name."""
        if not self.embedder.supports_images:
            return self.embedder.embed_texts([self.name])[0]
        return self.embedder.embed_images([crop_to_square(self.image, self.box)])[0]

    @cached_property
    def masked_embedding(self) -> Vector | None:
        """The embedding of the image with the object occluded; None with a text-only embedder."""
        if not self.embedder.supports_images:
            return None
        return self.embedder.embed_images([render_view(self.image, self.get_view("shape"))])[0]


@dataclass(frozen=True, slots=True)
class ProbeCandidate:
    """A probe before calibration."""

    context: ProbeContext
    kind: ProbeKind
    description: str  # Of the scene, with the object redacted.
    answer: str
    confounders: tuple[str, ...]  # In order of preference; calibration selects among them.
    rejection_reason: str = ""
    warnings: tuple[str, ...] = ()
    needs_unique_name: bool = False


def shuffle_weighted(names: list[str], weights: Iterable[float], rng: random.Random) -> list[str]:
    """Sample all `names` without replacement, with probabilities proportional to `weights`."""
    keys = [rng.expovariate(weight) for weight in weights]
    return [name for _, name in sorted(zip(keys, names, strict=True))]
