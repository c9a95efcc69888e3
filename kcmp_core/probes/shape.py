"""Shape probes, which ask for the object under a black rectangle."""

import random
from collections.abc import Iterable

from ..config import Settings
from ..imaging.geometry import compute_box_area
from ..lexicon import nouns
from .candidates import ProbeCandidate, ProbeContext, shuffle_weighted
from .helpers.base import Suggestion

_MAX_OCCLUDED_FRACTION = 0.6  # Of the image.
_MAX_ACCESSORY_METERS = 0.45  # Everyone wears a shirt, but not everyone a hat or a tie.


def build_shape_candidate(
    context: ProbeContext, suggestion: Suggestion, settings: Settings, rng: random.Random
) -> ProbeCandidate | None:
    """Build the shape probe for `context`, ordering the alternatives of `suggestion` by `rng`."""
    if not context.is_named:
        return None
    answer, names, reason = context.name, list(suggestion.alternatives), ""
    if settings.refine:
        # A class that occurs in the photo may also be under the rectangle, and so be correct.
        present = {answer, *(name for name, _ in context.labeled_boxes)}
        present.update(nouns.find_mentions(context.scene.description))
        names = [name for name in names if not nouns.has_same_class(name, present)]
        weights = [_compute_weight(answer, name, rank) for rank, name in enumerate(names)]
        names = shuffle_weighted(names, weights, rng)
        reason = find_shape_rejection_reason(context, answer)
    confounders = _deduplicate_classes(names, answer)
    return ProbeCandidate(context, "shape", suggestion.description, answer, confounders, reason)


def find_shape_rejection_reason(context: ProbeContext, answer: str) -> str:
    """Return why `answer` can be guessed from the masked image of `context`, or ""."""
    rectangle = context.get_view("shape").box or context.box
    area, entry = compute_box_area(rectangle), nouns.find_entry(answer)
    if nouns.is_person(answer):
        return "A person is anyone's first guess at what a rectangle hides."
    if nouns.is_clothing(answer) and not (entry and entry.size_meters < _MAX_ACCESSORY_METERS):
        return "Its place on the body gives a garment away."
    if nouns.is_background(answer):
        return "A background goes on beyond any rectangle."
    if area > _MAX_OCCLUDED_FRACTION * (context.image.width * context.image.height):
        return "The rectangle hides most of the photo, so there is little left to recognise."
    return ""


def _compute_weight(answer: str, name: str, rank: int) -> float:
    """A name must be a confounder about as often as an answer, or its presence is informative."""
    frequency = _get_frequency(name)
    weight = (frequency**2 or 0.02) if _get_frequency(answer) else 1 / (1 + frequency)
    return weight / (1 + (rank / 11) ** 4)


def _get_frequency(name: str) -> int:
    return entry.frequency if (entry := nouns.find_entry(name)) else 0


def _deduplicate_classes(names: Iterable[str], answer: str) -> tuple[str, ...]:
    distinct = [answer]
    for name in names:
        if not nouns.has_same_class(name, distinct):
            distinct.append(name)
    return tuple(distinct[1:])
