"""Probe accuracy: how often a model names what a masked or grayscale image no longer shows.

The "open" form asks for free text, the form in which a model is trained. The "choice" form is the
paper's, with lettered options.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from string import ascii_uppercase
from typing import assert_never

from ..config import Settings
from ..lexicon.colors import ACHROMATIC_COLORS, get_basic_color
from ..parsing.answers import parse_exchange
from ..parsing.open_answers import grade_reply
from ..types.generation import Exchange, Question, Sampling
from ..types.photo import View
from ..types.probe import UNNAMED_AREA, Probe
from ..utils.hashing import derive_seed
from .base import Answers, BlindPhoto, Score, Signal

# The credit lost for an answer that the reference also gives. A full discount would add the
# reference's noise; the analysis adjusts for the remainder over the whole audit.
_REFERENCE_DISCOUNT = 0.5
_BOXED_NAME = "area in the box"  # Without "red", which a model would repeat as its answer.


def get_object_name(photo: BlindPhoto, probe: Probe) -> str:
    """Return the `prompt_name` of `probe`, or else its object's name in `photo` without colors."""
    if probe.prompt_name:
        return probe.prompt_name
    name = next((item.name for item in photo.objects if item.id == probe.object_id), "")
    *modifiers, noun = name.lower().split() or ["scene"]
    return " ".join([*(word for word in modifiers if not get_basic_color(word)), noun])


def _build_questions(photo: BlindPhoto, settings: Settings) -> list[Question]:
    build = {"open": _build_open_questions, "choice": _build_choice_questions}[settings.probe_form]
    return [question for probe in photo.probes for question in build(photo, probe, settings)]


def _build_open_questions(
    photo: BlindPhoto, probe: Probe, settings: Settings
) -> Iterator[Question]:
    match probe.kind:
        case "shape":
            view, prompt = probe.view, settings.open_shape_prompt
        case "color" if probe.prompt_name == UNNAMED_AREA:
            view, prompt = probe.view, settings.open_color_prompt.replace("{name}", _BOXED_NAME)
        case "color":  # One grayscale image serves all objects, so the prompt names the object.
            view = View(photo.id, "gray")
            prompt = settings.open_color_prompt.replace("{name}", get_object_name(photo, probe))
        case _:
            assert_never(probe.kind)
    for rotation in range(settings.rotations):
        sampling = _build_sampling(settings, derive_seed(settings.seed, probe.id, rotation))
        yield Question(view, prompt, sampling, (), probe.id, rotation, answer=probe.answer)


def _build_choice_questions(
    photo: BlindPhoto, probe: Probe, settings: Settings
) -> Iterator[Question]:
    """Rotate the options, so that a position bias scores exactly chance."""
    seed = derive_seed(settings.seed, probe.view.key)
    shuffled = random.Random(seed).sample(sorted(probe.options), len(probe.options))
    template = {"shape": settings.shape_prompt, "color": settings.color_prompt}[probe.kind]
    for rotation in range(settings.rotations):
        offset = rotation % len(shuffled)
        options = (*shuffled[offset:], *shuffled[:offset])
        lines = [f"{ascii_uppercase[index]}. {option}" for index, option in enumerate(options)]
        prompt = template.replace("{options}", "\n".join(lines))
        sampling = _build_sampling(settings, derive_seed(seed, rotation))
        yield Question(probe.view, prompt, sampling, (), probe.id, rotation, options, probe.answer)


def _build_sampling(settings: Settings, seed: int) -> Sampling:
    return Sampling(settings.answer_tokens, settings.temperature, settings.top_p, seed)


def _score_answers(answers: Answers) -> Score | None:
    scorers = {"open": _score_open_answers, "choice": _score_choice_answers}
    return scorers[answers.settings.probe_form](answers)


def _score_open_answers(answers: Answers) -> Score | None:
    """Average the probes' accuracies, each discounted by the reference's accuracy."""
    target = _compute_open_accuracies(answers.photo, answers.exchanges)
    reference = _compute_open_accuracies(answers.photo, answers.reference)
    probes = [probe for probe in answers.photo.probes if probe.id in target]
    if answers.reference:  # A probe that the reference left unanswered would escape the discount.
        probes = [probe for probe in probes if probe.id in reference]
    if not probes:
        return None
    colors = [get_basic_color(probe.answer) for probe in probes if probe.kind == "color"]
    covariates = {
        "share_color_probes": len(colors) / len(probes),
        "share_achromatic_answers": sum(c in ACHROMATIC_COLORS for c in colors) / len(probes),
    }
    value = fmean(target[p.id] * (1 - _REFERENCE_DISCOUNT * reference.get(p.id, 0)) for p in probes)
    return Score(value, probes=target, ease=covariates)


def _compute_open_accuracies(photo: BlindPhoto, exchanges: Iterable[Exchange]) -> dict[str, float]:
    probes = {probe.id: probe for probe in photo.probes}
    grades = defaultdict(list)
    for exchange in exchanges:
        if exchange.reply and (probe := probes.get(exchange.question.probe_id)):
            grade = grade_reply(exchange.reply, probe, get_object_name(photo, probe))
            if grade is not None:
                grades[probe.id].append(grade)
    return {probe_id: fmean(values) for probe_id, values in grades.items()}


def _score_choice_answers(answers: Answers) -> Score | None:
    """Average the probes' accuracies, each over its answered rotations."""
    grades = defaultdict(list)
    for exchange in answers.exchanges:
        if (parsed := parse_exchange(exchange)) and parsed.outcome == "answered":
            grades[exchange.question.probe_id].append(parsed.option == exchange.question.answer)
    accuracies = {probe_id: fmean(values) for probe_id, values in grades.items()}
    return Score(fmean(accuracies.values()), probes=accuracies) if accuracies else None


SIGNAL = Signal(
    name="probes",
    title="Probes",
    sentence="How often the model gets an object or its color right when it is hidden.",
    needs=("probes",),
    questions=_build_questions,
    score=_score_answers,
    weight=0.05,
)
