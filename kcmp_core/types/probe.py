"""A probe: a question about a hidden object or color, with its answer and distractors."""

from dataclasses import dataclass
from typing import Literal

from .photo import View

ProbeKind = Literal["shape", "color"]

# An area that no model could name. Its color probe points to it with a box, and not by this name.
UNNAMED_AREA = "unnamed area"


@dataclass(frozen=True, slots=True)
class Confounder:
    """The paper's term for a distractor option."""

    text: str
    rationality: float | None = None


@dataclass(frozen=True, slots=True)
class Probe:
    id: str
    photo_id: str
    object_id: str  # Empty for a whole-image color probe.
    kind: ProbeKind
    view: View
    answer: str
    confounders: tuple[Confounder, ...]
    relevance: float | None = None
    filter_score: float | None = None
    rejection_reason: str = ""  # Why calibration rules the probe out, whatever its rank.
    warnings: tuple[str, ...] = ()  # What a reviewer should look at first.
    kept: bool = False
    reason: str = ""  # Why it was kept or dropped.
    decision: Literal["include", "exclude"] | None = (
        None  # The user's, which overrides calibration.
    )
    edited: bool = False
    reviewed: bool = False
    conflict: str = ""  # Why another object of the photo rules the probe out. It follows edits.
    needs_unique_name: bool = False  # The helper does not give this color for the name alone.
    prompt_name: str = ""  # Of the object in a color question. If empty, it is derived.

    @property
    def options(self) -> tuple[str, ...]:
        return (self.answer, *(confounder.text for confounder in self.confounders))
