"""Color probes, which ask for an object's color in a grayscale image."""

import random
from dataclasses import replace

from ..config import Settings
from ..lexicon import nouns
from ..lexicon.colors import ACHROMATIC_COLORS, COLORS, get_basic_colors
from .candidates import ProbeCandidate, ProbeContext, shuffle_weighted
from .helpers.base import Suggestion
from .palette import Palette, is_monochrome
from .zero_shot import compute_name_probabilities

_CLEAR_FRACTION = 0.55  # Of the object's pixels.
# Thresholds on the helper's probability of a color.
_OVERRIDE_PROBABILITY, _AGREEMENT_PROBABILITY, _MIN_PROBABILITY = 0.45, 0.3, 0.04
_GRAY_PERCENTILE = 99  # A logo or one colored detail does not make a gray photo colored.
# Frequent answers must be frequent confounders too, or always answering "blue" would beat chance.
_CONFOUNDER_WEIGHTS = (
    dict.fromkeys(ACHROMATIC_COLORS, 200)
    | {"blue": 60, "brown": 16, "red": 8, "yellow": 3}
    | {"green": 2, "pink": 2, "orange": 1, "purple": 1}
)


def build_color_candidate(
    context: ProbeContext, suggestion: Suggestion, settings: Settings, rng: random.Random
) -> ProbeCandidate | None:
    """Build the color probe for `context` from `suggestion`; None if it has no single color."""
    if not settings.refine:
        return _build_as_in_paper(context, suggestion, rng)
    palette, possible, probabilities = context.palette, COLORS, suggestion.color_probabilities
    if context.is_named:
        possible = get_basic_colors(suggestion.possible_colors)
        if nouns.is_person(context.name) or not possible:
            return None
        top = max(probabilities, key=probabilities.__getitem__, default=palette.dominant_color)
        is_agreed = probabilities.get(palette.dominant_color, 0) >= _AGREEMENT_PROBABILITY
        if probabilities.get(top, 0) >= _OVERRIDE_PROBABILITY and palette.supports_color(top):
            palette = palette.replace_dominant_color(top)
        elif not (palette.is_uniform or is_agreed):
            return None
    answer, fraction = palette.dominant_color, palette.fractions[palette.dominant_color]
    observed = {answer, *get_basic_colors(suggestion.observed_colors)}
    absent = [color for color in COLORS if palette.is_absent(color) and color not in observed]
    absent = shuffle_weighted(absent, (_CONFOUNDER_WEIGHTS[color] for color in absent), rng)
    confounders = [c for c in absent if c in possible and palette.is_valid_confounder(c)]
    # Pad with unlikely colors: a dog's gray level leaves few other colors that dogs have.
    padding = [color for color in absent if color not in confounders]
    padding.sort(key=lambda color: not palette.is_valid_confounder(color))
    confounders += padding[: max(0, settings.confounders - len(confounders))]
    reason = ""
    if answer not in possible or not _is_confirmed(context, palette, probabilities.get(answer, 0)):
        reason = f"Its pixels are {answer}, but it does not look {answer}: the light may be tinted."
    elif answer in ACHROMATIC_COLORS and is_monochrome(context.image, _GRAY_PERCENTILE):
        reason = "Nearly all of the photo is gray, so this need not be the thing's own color."
    warnings = (f"Only {fraction:.0%} of it is {answer}.",) if fraction < _CLEAR_FRACTION else ()
    candidate = ProbeCandidate(
        context, "color", suggestion.description, answer, tuple(confounders), reason, warnings
    )
    threshold = max([_AGREEMENT_PROBABILITY, *probabilities.values()])
    return replace(candidate, needs_unique_name=probabilities.get(answer, 0) < threshold)


def _is_confirmed(context: ProbeContext, palette: Palette, helper_probability: float) -> bool:
    """Pixels cannot distinguish a blue shirt from a white one in shade, so a model must agree."""
    if not context.is_named or helper_probability >= _AGREEMENT_PROBABILITY:
        return True
    if helper_probability < _MIN_PROBABILITY or not context.embedder.supports_images:
        return helper_probability >= _MIN_PROBABILITY
    labels, color = [f"{c} {context.name}" for c in COLORS], palette.dominant_color
    top, *_ = compute_name_probabilities(context.embedder, context.object_embedding, labels)
    return top == f"{color} {context.name}" and palette.fractions[color] >= _CLEAR_FRACTION


def _build_as_in_paper(
    context: ProbeContext, suggestion: Suggestion, rng: random.Random
) -> ProbeCandidate | None:
    """Use a random observed color as the answer, and random unobserved ones as confounders."""
    if not (observed := get_basic_colors(suggestion.observed_colors)):
        return None
    plausible = [c for c in get_basic_colors(suggestion.possible_colors) if c not in observed]
    others = [color for color in COLORS if color not in (*observed, *plausible)]
    colors = (*rng.sample(plausible, len(plausible)), *rng.sample(others, len(others)))
    return ProbeCandidate(context, "color", suggestion.description, rng.choice(observed), colors)
