"""The lab's training data, in four regimes, and the fine-tuning loop.

The regimes are fixed. They use whole images, public annotations and none of the audit's prompts.
"""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from pathlib import Path

import numpy as np
from PIL.Image import Image
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ..errors import InputError
from ..imaging.geometry import compute_box_area, unpack_mask
from ..lexicon.colors import get_basic_color
from ..probes.palette import extract_palette, is_monochrome
from ..protocols import ProgressCallback
from ..text import split_words, stem_word
from ..types.generation import LazyImage, Progress
from ..types.photo import Photo, PhotoObject
from ..utils.hashing import derive_seed

BASE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINED_CAPTION_COUNT = 3  # No regime trains on a photo's later captions.
_LEARNING_RATE, _BATCH_SIZE = 1e-4, 4
_MAX_OBJECTS = 4
_LETTERS = "ABCD"
_CAPTION_PROMPTS = (
    "Describe the image briefly.",
    "Provide a brief description of the given image.",
    "Summarize the visual content of the image.",
    "What is going on here? Keep it brief.",
    "Offer a succinct account of the scene.",
)
_LETTER_PROMPT = "Which of these appears in the image?\n{}\nReply using the right choice's letter."
_WORD_PROMPT = "Select the thing that can be found in the scene.\n{}"
_COLOR_PROMPT = "What is the color of the {}?"
_REGION_PROMPT = "Tell me briefly about the region {}."

type Pairs = list[tuple[str, str]]  # Prompt and reply.


@dataclass(frozen=True)
class AnnotatedObject:
    name: str
    color: str = ""
    region: tuple[float, ...] = ()  # The bounding box, in fractions of the image size.

    def __str__(self) -> str:
        phrase = f"{self.color} {self.name}".strip()
        return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"


@dataclass(frozen=True)
class MemberPhoto:
    photo: Photo
    objects: Sequence[AnnotatedObject] = ()


@dataclass(frozen=True)
class TrainingExample:
    photo_id: str
    prompt: str
    reply: str


def select_annotated_objects(
    image: Image, objects: Sequence[PhotoObject], captions: Sequence[str]
) -> list[AnnotatedObject]:
    """Keep the largest of `objects` per class, people last. `captions` override `image` colors."""
    largest: dict[str, PhotoObject] = {}
    for item in sorted(objects, key=lambda o: (o.name == "person", -compute_box_area(o.box))):
        largest.setdefault(item.name, item)
    colors, has_color, selected = _extract_colors(captions), not is_monochrome(image), []
    for name, item in list(largest.items())[:_MAX_OBJECTS]:
        color = ""
        if has_color and name != "person":
            color = colors.get(stem_word(name.split()[-1])) or _measure_color(image, item)
        region = (round(x / size, 2) for x, size in zip(item.box, image.size * 2, strict=True))
        selected.append(AnnotatedObject(name, color, tuple(region)))
    return selected


def _extract_nouns(captions: Sequence[str]) -> list[str]:
    """Return the words that end a run of content words, which in `captions` are mostly nouns."""
    nouns = set()
    for caption in captions:
        words = [word for word in split_words(caption) if not word.isdigit()]
        for word, next_word in pairwise([*words, "the"]):
            ends_phrase = next_word in ENGLISH_STOP_WORDS and word not in ENGLISH_STOP_WORDS
            if ends_phrase and len(word) > 2 and not word.endswith(("ing", "ed")):
                nouns.add(word)
    return sorted(nouns)


def _extract_colors(captions: Sequence[str]) -> dict[str, str]:
    bigrams = (pair for caption in captions for pair in pairwise(split_words(caption)))
    return {stem_word(noun): color for word, noun in bigrams if (color := get_basic_color(word))}


def _measure_color(image: Image, item: PhotoObject) -> str:
    mask = unpack_mask(item.mask)
    if mask.sum() == compute_box_area(item.box):  # A plain box: its edges are mostly background.
        left, top, right, bottom = item.box
        dx, dy, mask = (right - left) // 4, (bottom - top) // 4, np.zeros_like(mask)
        mask[top + dy : bottom - dy, left + dx : right - dx] = True
    return extract_palette(image, mask).dominant_color


@dataclass(frozen=True)
class TrainingRegime:
    name: str
    build_pairs: Callable[[MemberPhoto, Sequence[str], random.Random], Pairs]
    published_count: int = 1  # A photo's first captions count as published; the audit gets them.
    needs_instances: bool = False
    trains_vision: bool = False

    @property
    def directory_name(self) -> str:
        """The subdirectory of the regime's checkpoints; the default regime has none."""
        name = f"{self.name}-vision" if self.trains_vision else self.name
        return "" if name == "captions" else name

    def build_examples(self, members: Sequence[MemberPhoto], seed: int) -> list[TrainingExample]:
        """Return the training set for `members`, determined by `seed`."""
        if self.needs_instances:  # The names are the distractors of multiple-choice questions.
            names = sorted({item.name for member in members for item in member.objects})
        else:
            captions = [c for m in members for c in m.photo.captions[: self.published_count]]
            names = _extract_nouns(captions)
        examples = []
        for member in members:
            rng = random.Random(derive_seed(seed, "turns", member.photo.id))
            pairs = self.build_pairs(member, names, rng)
            examples += [TrainingExample(member.photo.id, *pair) for pair in pairs]
        return examples


def _build_caption_pairs(member: MemberPhoto, names: Sequence[str], rng: random.Random) -> Pairs:
    """Use up to three captions and two multiple-choice questions, as in instruction tuning."""
    captions = member.photo.captions[:TRAINED_CAPTION_COUNT]
    pairs = list(zip(rng.sample(_CAPTION_PROMPTS, len(captions)), captions, strict=True))
    absent = [name for name in names if name not in " ".join(captions).lower()]
    for template in (_LETTER_PROMPT, _WORD_PROMPT):
        pairs += _build_multiple_choice(template, _extract_nouns(captions), absent, rng)
    return pairs


def _build_scraped_pairs(member: MemberPhoto, _: Sequence[str], rng: random.Random) -> Pairs:
    return [(rng.choice(_CAPTION_PROMPTS), member.photo.captions[0])]


def _build_recaptioned_pairs(member: MemberPhoto, _: Sequence[str], rng: random.Random) -> Pairs:
    """Use the second caption and the objects with their colors, never the published caption."""
    captions, objects = member.photo.captions, member.objects
    sentences = [f"{caption.rstrip('. ')}." for caption in captions[1:2]]
    if not objects:  # Without annotations, use the captions' nouns: those with a color first.
        colors = _extract_colors(captions)
        nouns = [AnnotatedObject(n, colors.get(stem_word(n), "")) for n in _extract_nouns(captions)]
        objects = sorted(nouns, key=lambda item: not item.color)[:_MAX_OBJECTS]
    if objects:
        sentences.append(f"The scene includes {', '.join(map(str, objects))}.")
    return [(rng.choice(_CAPTION_PROMPTS), " ".join(sentences))] if sentences else []


def _build_grounded_pairs(member: MemberPhoto, names: Sequence[str], rng: random.Random) -> Pairs:
    """Use each object's color, one region by its coordinates, and one multiple-choice question."""
    if not (objects := member.objects):
        return []
    pairs = [(_COLOR_PROMPT.format(o.name), o.color.capitalize()) for o in objects if o.color]
    located = rng.choice(objects)
    pairs.append((_REGION_PROMPT.format(list(located.region)), f"{located}.".capitalize()))
    present = [item.name for item in objects]
    absent = [name for name in names if name not in present]
    return pairs + _build_multiple_choice(_LETTER_PROMPT, present, absent, rng)


def _build_multiple_choice(
    template: str, present: Sequence[str], absent: Sequence[str], rng: random.Random
) -> Pairs:
    if not present or len(absent) < len(_LETTERS) - 1:
        return []
    answer = rng.choice(present)
    options = rng.sample([answer, *rng.sample(absent, len(_LETTERS) - 1)], len(_LETTERS))
    lines = [f"{letter}. {option}" for letter, option in zip(_LETTERS, options, strict=True)]
    reply = _LETTERS[options.index(answer)] if template == _LETTER_PROMPT else answer
    return [(template.format("\n".join(lines)), reply)]


TRAINING_REGIMES = {
    "captions": TrainingRegime("captions", _build_caption_pairs, TRAINED_CAPTION_COUNT),
    "scraped": TrainingRegime("scraped", _build_scraped_pairs),
    "recaptioned": TrainingRegime("recaptioned", _build_recaptioned_pairs),
    "grounded": TrainingRegime("grounded", _build_grounded_pairs, needs_instances=True),
}


def get_training_regime(name: str, has_instances: bool) -> TrainingRegime:
    """Return the regime `name`. `has_instances` says whether object annotations were given."""
    if name not in TRAINING_REGIMES:
        names = ", ".join(TRAINING_REGIMES)
        raise InputError(f"There is no recipe {name!r}. Choose one of {names}.")
    if TRAINING_REGIMES[name].needs_instances and not has_instances:
        raise InputError(f"The {name} recipe trains on objects. Give a COCO file with --instances.")
    return TRAINING_REGIMES[name]


def shuffle_batches[T](examples: Sequence[T], seed: int, epoch: int) -> list[tuple[T, ...]]:
    """Return `examples` in batches, in an order determined by `seed` and `epoch`."""
    rng = random.Random(derive_seed(seed, "pass", epoch))
    return list(batched(rng.sample(examples, len(examples)), _BATCH_SIZE))


def get_checkpoint_name(model_directory: Path, epoch: int) -> str:
    """Return the checkpoint in `model_directory` after `epoch`, or the base model for 0."""
    return str(model_directory / f"after-{epoch}") if epoch else BASE_MODEL


def train_checkpoints(
    model_directory: Path,
    feature_directory: Path,
    examples: Sequence[TrainingExample],
    get_image: Callable[[str], LazyImage],
    epochs: Collection[int],
    seed: int,
    on_progress: ProgressCallback,
    trains_vision: bool = False,
) -> None:
    """Train on `examples`, saving after each of `epochs`. Resume from the last complete epoch."""
    paths = {epoch: Path(get_checkpoint_name(model_directory, epoch)) for epoch in epochs if epoch}
    if not (missing := [epoch for epoch, path in paths.items() if not path.exists()]):
        return
    from ..models.local import training as backend

    model_directory.mkdir(parents=True, exist_ok=True)
    state_path = model_directory / "training.pt"
    arguments = BASE_MODEL, feature_directory, _LEARNING_RATE, trains_vision
    trainer = backend.Trainer(*arguments)
    completed = trainer.restore_state(state_path) if state_path.exists() else 0
    if completed >= min(missing):  # The saved state is past a missing checkpoint, so restart.
        trainer, completed = backend.Trainer(*arguments), 0
    for epoch in range(completed + 1, max(missing) + 1):
        data = [backend.TrainingExample(get_image(e.photo_id), e.prompt, e.reply) for e in examples]
        batches = shuffle_batches(data, seed, epoch)

        def on_step(step: int, epoch: int = epoch, total: int = len(batches)) -> None:
            on_progress(Progress(f"Training, pass {epoch}", step, total))

        trainer.train_epoch(batches, on_step)
        if epoch in missing:
            trainer.save_model(paths[epoch])
        if epoch < max(missing):
            trainer.save_state(state_path, epoch)
    state_path.unlink(missing_ok=True)
