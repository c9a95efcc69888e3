"""Validate the options and object names that a user enters, and apply edits to a probe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import assert_never

from PIL.Image import Image

from ..config import Settings
from ..errors import InputError
from ..lexicon import nouns
from ..lexicon.colors import COLORS, get_basic_color
from ..protocols import Toolkit
from ..types.photo import PhotoObject, Scene
from ..types.probe import Probe, ProbeKind
from ..utils.hashing import derive_seed
from .builder import EXTRA_SUGGESTIONS, build_candidate
from .calibration import calibrate_candidates
from .candidates import ProbeCandidate, ProbeContext
from .helpers import create_helper
from .helpers.base import Suggestion
from .names import POSSESSIVE
from .shape import find_shape_rejection_reason

EDIT_LOST_WARNING = "Your edit of this probe no longer fits its object, so it was written afresh."


@dataclass(frozen=True, slots=True)
class UserOptions:
    """The options of a probe that the user entered. The others are rebuilt with the object."""

    answer: str = ""
    confounders: tuple[str, ...] = ()


class ProbeRewriter:
    """Returns edited, recalibrated copies of `probe`, from one suggestion of the helper."""

    def __init__(
        self,
        probe: Probe,
        image: Image,
        scene: Scene,
        objects: Sequence[PhotoObject],
        tools: Toolkit,
        settings: Settings,
    ) -> None:
        photo_object = next((item for item in objects if item.id == probe.object_id), None)
        if probe.object_id and photo_object is None:
            raise InputError("This probe's object has been deleted. Prepare the photo again.")
        self._probe, self._settings, self._helper = probe, settings, create_helper(tools)
        self._context = ProbeContext(photo_object, image, scene, objects, tools.embedder)

    def set_options(self, answer: str, confounders: Sequence[str]) -> Probe:
        """Use `answer` and `confounders`. Raise InputError if they are invalid or ambiguous."""
        options = [nouns.normalize_name(text) for text in (answer, *confounders)]
        if len(confounders) != (count := self._settings.confounders):
            raise InputError(
                f"Every probe of this audit has {count} wrong options, so that chance is "
                f"the same for all, but {len(confounders)} were given. Add or remove some."
            )
        for text in options:
            if text not in self._probe.options and (error := _check_option(self._probe.kind, text)):
                raise InputError(error)
        for first, second in combinations(options, 2):
            if self._has_equivalent(first, [second]):
                raise InputError(
                    f"“{first}” and “{second}” can mean the same thing, so a reply could be both "
                    "right and wrong. Replace one of them."
                )
        return self._calibrate_in_order(options[0], options[1:])

    def resample_confounders(self, keep: Sequence[str] = ()) -> Probe:
        """Replace as many confounders as possible, except those in `keep`."""
        probe = self._probe
        suggested = self._list_confounders(derive_seed(self._settings.seed, probe.options))
        unused = [text for text in suggested if not self._has_equivalent(text, probe.options)]
        if not unused:
            raise InputError(
                f"No other wrong option suits “{probe.answer}” here. "
                "Type your own, or exclude the probe."
            )
        padding = probe.options[1:][: max(0, self._settings.confounders - len(unused))]
        resampled = self._calibrate_options(probe.answer, [*unused, *padding])
        if not keep:
            return resampled
        new_first = sorted(resampled.options[1:], key=lambda text: text in probe.options)
        confounders = self._select_distinct(probe.answer, (*keep, *new_first))
        return self._calibrate_in_order(probe.answer, _preserve_positions(confounders, probe))

    def reapply_user_options(self, old: Probe, user: UserOptions) -> Probe:
        """Apply the options that the `user` entered in `old` to the rebuilt probe.

        The other confounders of `old` are retained only if they are also candidates for this one.
        """
        new = self._probe
        answer = new.answer if _check_option(old.kind, user.answer) else user.answer
        entered = [text for text in user.confounders if not _check_option(old.kind, text)]
        available = (*new.options[1:], *self._list_confounders(self._settings.seed))
        retained = [text for text in old.options[1:] if text in available]
        confounders = self._select_distinct(answer, (*entered, *retained, *available))
        if len(confounders) < self._settings.confounders:
            return replace(new, warnings=(EDIT_LOST_WARNING, *new.warnings))
        warnings = [
            f"Your option “{text}” no longer fits, and was left out."
            for text in (user.answer, *user.confounders)
            if text in old.options and text not in (answer, *confounders)
        ]
        if answer in user.confounders and answer != old.answer:
            warnings.append(f"Your wrong option “{answer}” is now the answer, and was replaced.")
        if old.view != new.view and not self._has_equivalent(answer, [new.answer]):
            warnings += [f"You typed “{answer}” before the mask changed. Is it “{new.answer}” now?"]
        probe = self._calibrate_in_order(answer, _preserve_positions(confounders, old))
        return replace(probe, warnings=(*warnings, *probe.warnings))

    @cached_property
    def _suggestion(self) -> Suggestion:
        count = self._settings.confounders + EXTRA_SUGGESTIONS
        return self._helper.suggest_confounders([self._context], count)[0]

    def _build_candidate(self, seed: int) -> ProbeCandidate | None:
        settings = self._settings.changed(seed=seed)
        return build_candidate(self._context, self._probe.kind, self._suggestion, settings)

    def _list_confounders(self, seed: int) -> tuple[str, ...]:
        return candidate.confounders if (candidate := self._build_candidate(seed)) else ()

    def _calibrate_in_order(self, answer: str, confounders: Sequence[str]) -> Probe:
        probe = self._calibrate_options(answer, confounders)
        ordered = sorted(probe.confounders, key=lambda item: confounders.index(item.text))
        return replace(probe, confounders=tuple(ordered))

    def _calibrate_options(self, answer: str, confounders: Sequence[str]) -> Probe:
        old, context, settings = self._probe, self._context, self._settings
        description = nouns.redact_name(self._suggestion.description, answer)
        candidate = ProbeCandidate(context, old.kind, description, answer, tuple(confounders))
        # The rejection reason and the warnings of the generated answer hold for any confounders.
        if (generated := self._build_candidate(settings.seed)) and generated.answer == answer:
            candidate = replace(generated, description=description, confounders=tuple(confounders))
        elif old.kind == "shape" and settings.refine:
            reason = find_shape_rejection_reason(context, answer)
            candidate = replace(candidate, rejection_reason=reason)
        (new,) = calibrate_candidates([candidate], self._helper, settings)
        new = replace(new, id=old.id, kept=old.kept, reason=old.reason, decision=old.decision)
        if answer == old.answer:  # The open question stays the same, and so does its reply.
            new = replace(new, prompt_name=old.prompt_name)
        return replace(new, conflict=old.conflict, edited=True, reviewed=True)

    def _select_distinct(self, answer: str, texts: Iterable[str]) -> list[str]:
        options = [answer]
        for text in texts:
            if not self._has_equivalent(text, options):
                options.append(text)
        return options[1 : self._settings.confounders + 1]

    def _has_equivalent(self, text: str, options: Sequence[str]) -> bool:
        match self._probe.kind:
            case "shape":
                return nouns.has_same_class(text, options)
            case "color":
                return (get_basic_color(text) or text) in [get_basic_color(o) or o for o in options]
            case _:
                assert_never(self._probe.kind)


def _preserve_positions(confounders: Sequence[str], old: Probe) -> list[str]:
    """Order `confounders` so that those retained from `old` keep their indexes."""
    added = [text for text in confounders if text not in old.options[1:]]
    slots = (text for text in old.options[1:] if text in confounders or added)
    return [text if text in confounders else added.pop(0) for text in slots] + added


def _check_option(kind: ProbeKind, option: str) -> str:
    """Return why the normalized `option` is invalid for a probe of `kind`, or ""."""
    if not option:
        return "An option is empty. Type a name for each."
    if not nouns.is_valid_name(option) or POSSESSIVE.match(option):
        return (
            f"“{option[:60]}” cannot be an option: it would stand out from the others. Name the "
            f"thing alone, in at most {nouns.MAX_NAME_WORDS} plain words and "
            f"{nouns.MAX_NAME_CHARACTERS} characters."
        )
    if kind == "color" and not (get_basic_color(option) and len(option.split()) <= 2):
        return f"“{option}” is not a color that KCMP knows. Use one of {', '.join(COLORS)}."
    return ""
