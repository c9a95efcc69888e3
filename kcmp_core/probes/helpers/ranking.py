"""A small local model as helper. It cannot write JSON, so it ranks candidates from the lexicon."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import batched, starmap

import numpy as np
from PIL.Image import Image

from ...errors import HelperError
from ...imaging.geometry import pack_mask
from ...imaging.views import crop_masked_object
from ...lexicon import nouns
from ...lexicon.colors import BASIC_COLOR_BY_WORD, COLORS, remove_color_words
from ...protocols import ChatModel, Embedder, compute_log_likelihoods
from ...types.generation import Request, Sampling
from ..candidates import ProbeContext
from ..regions import Region
from ..zero_shot import Vector, compute_name_probabilities, compute_name_similarities
from . import base
from .base import RationalityQuery, SceneDescription, Suggestion

DESCRIBE_PROMPT = "Describe this photo in one sentence."
LABEL_PROMPT = "What is this? Answer with one noun."
_SUBJECT_PROMPT = "What is the main object in this picture? Answer with one noun."
_COLOR_PROMPT = "What color is the {}? Answer in one word."
_LIST_PROMPT = "List the objects in this photo, separated by commas."
_COLOR_WORDS = tuple(word.capitalize() for word in (*COLORS, "grey", "silver"))
_YES_NO = ("Yes", "No")
_SHORTLIST_SIZE = 4
_MIN_SCENE_SCORE = 0.08
_FOREIGN_SCENE_FACTOR = 0.5  # For a class that shares no scene type with the answer.
_MAX_SIZE_RATIO = 3  # Between the typical sizes of a confounder and the answer.


class RankingHelper:
    """Implements `Helper` with the log probabilities of `model` and the vectors of `embedder`."""

    def __init__(self, model: ChatModel, embedder: Embedder) -> None:
        self._model, self._embedder = model, embedder

    def describe_scene(self, photo_id: str, image: Image, list_names: bool) -> SceneDescription:
        return self.describe_scenes({photo_id: image}, list_names)[photo_id]

    def describe_scenes(
        self, images: Mapping[str, Image], list_names: bool
    ) -> dict[str, SceneDescription]:
        """Describe `images` by photo id. A decoding step reads every weight, so they share it."""
        token_limits = {DESCRIBE_PROMPT: 40, _SUBJECT_PROMPT: 6}
        if list_names:
            token_limits[_LIST_PROMPT] = 40
        requests = [
            Request(prompt, photo, Sampling(limit))
            for photo in starmap(base.wrap_photo, images.items())
            for prompt, limit in token_limits.items()
        ]
        replies = batched(base.generate_texts(self._model, requests), len(token_limits))
        return dict(zip(images, starmap(self._parse_description, replies), strict=True))

    def _parse_description(self, reply: str, subject: str, *lists: str) -> SceneDescription:
        if not (description := re.split(r"(?<=\.)\s", reply.strip())[0]):
            raise self._create_error("an empty description of this photo")
        names = [_parse_noun(subject), *nouns.find_mentions(" ".join([description, *lists]))]
        names += (nouns.normalize_name(s) for text in lists for s in re.split(r"[,\n]|\d\.", text))
        names = list(filter(nouns.is_valid_name, names))
        return SceneDescription(description, tuple(dict.fromkeys(names)))

    def estimate_presence(
        self, photo_id: str, image: Image, scene: SceneDescription, names: Sequence[str]
    ) -> dict[str, float]:
        photo = base.wrap_photo(photo_id, image)  # Its features are cached by `describe_scene`.
        requests = [Request(_build_presence_prompt(name), photo) for name in names]
        return dict(zip(names, self._compute_softmax(requests)[:, 0].tolist(), strict=True))

    def label_regions(self, photo_id: str, image: Image, regions: Sequence[Region]) -> list[str]:
        crops = [crop_masked_object(image, region.pixels, region.box) for region in regions]
        requests = []
        for region, crop in zip(regions, crops, strict=True):
            lazy_crop = base.wrap_derived_image(photo_id, pack_mask(region.pixels).counts, crop)
            requests.append(Request(LABEL_PROMPT, lazy_crop, Sampling(8)))
        parsed = map(_parse_noun, base.generate_texts(self._model, requests))
        names = [name if nouns.is_valid_name(name) else "background" for name in parsed]
        if not self._embedder.supports_images:
            return names
        return list(map(self._rerank_label, requests, names, self._embedder.embed_images(crops)))

    def _rerank_label(self, request: Request, label: str, vector: Vector) -> str:
        """Maximize the joint score of CLIP and the model, which alone calls a spoon "coffee"."""
        names = [label, *(entry.name for entry in nouns.load_entries()), *nouns.BACKGROUNDS]
        clip = compute_name_probabilities(self._embedder, vector, names)
        shortlist = list(dict.fromkeys([label, *list(clip)[:_SHORTLIST_SIZE]]))
        (log_probs,) = self._compute_log_probs([request], [name.capitalize() for name in shortlist])
        scores = [math.log(clip[n]) + p / 2 for n, p in zip(shortlist, log_probs, strict=True)]
        return shortlist[int(np.argmax(scores))]

    def suggest_confounders(self, contexts: Sequence[ProbeContext], count: int) -> list[Suggestion]:
        photo = base.wrap_photo(contexts[0].scene.photo_id, contexts[0].image)
        names = (c.name for c in contexts if c.is_named and c.check_color)
        colors = {name: dict.fromkeys(COLORS, 0.0) for name in names if not nouns.is_person(name)}
        requests = [Request(_COLOR_PROMPT.format(name), photo) for name in colors]
        for name, row in zip(colors, self._compute_softmax(requests, _COLOR_WORDS), strict=True):
            for word, probability in zip(_COLOR_WORDS, row.tolist(), strict=True):
                colors[name][BASIC_COLOR_BY_WORD[word.lower()]] += probability
        return [self._build_suggestion(c, count, colors.get(c.name, {})) for c in contexts]

    def _build_suggestion(
        self, context: ProbeContext, count: int, color_probabilities: Mapping[str, float]
    ) -> Suggestion:
        description = remove_color_words(nouns.redact_name(context.scene.description, context.name))
        if entry := nouns.find_entry(context.name):
            excluded, colors = [entry], COLORS if entry.colors == ("any",) else entry.colors
        else:  # Any of the nearest classes may be a synonym that the lexicon lacks.
            excluded, colors = self._find_nearest_entries(context.name), COLORS
        if (vector := context.masked_embedding) is None:
            vector = self._embedder.embed_texts([description])[0]
        alternatives = self._rank_alternatives(context, vector, excluded, count)
        observed = tuple(c for c, fraction in context.palette.fractions.items() if fraction >= 0.2)
        observed = observed or (context.palette.dominant_color,)
        return Suggestion(description, alternatives, observed, colors, color_probabilities)

    def _rank_alternatives(
        self, context: ProbeContext, vector: Vector, excluded: Sequence[nouns.Entry], count: int
    ) -> tuple[str, ...]:
        """Return the classes that match `excluded[0]` in size and scene type; at least `count`."""
        entry, others = excluded[0], [e for e in nouns.load_entries() if e not in excluded]
        similarities = compute_name_similarities(self._embedder, vector, [e.name for e in others])
        scores = compute_name_probabilities(self._embedder, vector, [*nouns.SCENE_TYPES.values()])
        scene_types = {k for k, v in nouns.SCENE_TYPES.items() if scores[v] > _MIN_SCENE_SCORE}
        if any(nouns.is_person(name) for name, _ in context.labeled_boxes):
            scene_types |= entry.scene_types & nouns.PERSON_SCENE_TYPES
        ranking = []
        for other, similarity in zip(others, similarities, strict=True):
            mismatches = (
                other.scene_types.isdisjoint(entry.scene_types),
                not 1 / _MAX_SIZE_RATIO <= other.size_meters / entry.size_meters <= _MAX_SIZE_RATIO,
                other.scene_types.isdisjoint(scene_types),
            )
            ranking.append((mismatches, -similarity, other.name))
        ranked = enumerate(sorted(ranking))
        return tuple(name for rank, (flags, _, name) in ranked if rank < count or not any(flags))

    def _find_nearest_entries(self, name: str) -> list[nouns.Entry]:
        entries = nouns.load_entries()
        vector = self._embedder.embed_texts([f"a photo of a {name}"])[0]
        similarities = compute_name_similarities(self._embedder, vector, [e.name for e in entries])
        return [entries[index] for index in np.argsort(-similarities)[:3]]

    def rate_options(self, queries: Sequence[RationalityQuery]) -> list[list[float]]:
        # One pass gives the probability of "Yes", which the paper estimates by sampling.
        requests = [Request(build_rationality_prompt(q, o)) for q in queries for o in q.options]
        ratings = iter(self._compute_softmax(requests)[:, 0].tolist())
        return [[next(ratings) * _get_scene_factor(q, o) for o in q.options] for q in queries]

    def _compute_softmax(
        self, requests: list[Request], openings: Sequence[str] = _YES_NO
    ) -> np.ndarray:
        """Return a distribution over `openings` for each of `requests`, one per row."""
        log_probs = self._compute_log_probs(requests, openings)
        odds = np.exp(log_probs - log_probs.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def _compute_log_probs(self, requests: list[Request], openings: Sequence[str]) -> np.ndarray:
        items = [(request, openings) for request in requests]
        rows = compute_log_likelihoods(self._model, items) if items else []
        # The row of a failed request is empty.
        if not all(len(row) == len(openings) and np.isfinite(row).all() for row in rows):
            raise self._create_error("no usable probabilities")
        return np.array(rows).reshape(-1, len(openings))

    def _create_error(self, output: str) -> HelperError:
        spec = self._model.info.spec
        return HelperError(f"The helper {spec} gave {output}. Choose another helper.")


def _get_scene_factor(query: RationalityQuery, option: str) -> float:
    """A small model finds nearly anything plausible, even a helicopter in place of a tractor."""
    answer, other = nouns.find_entry(query.name), nouns.find_entry(option)
    if query.kind == "shape" and answer and other:
        return _FOREIGN_SCENE_FACTOR if answer.scene_types.isdisjoint(other.scene_types) else 1
    return 1


def _parse_noun(reply: str) -> str:
    """Return the class name in `reply`, or "" for an activity or for text read from the image."""
    name = nouns.to_singular(nouns.normalize_name(reply))
    is_unlikely = len(name.split()) > (1 if reply.istitle() else 2) or name.endswith("ing")
    return "" if reply.isupper() or (is_unlikely and not nouns.find_entry(name)) else name


def _build_presence_prompt(name: str) -> str:
    is_plural = name.endswith("s") and not name.endswith(("ss", "us"))
    if nouns.is_clothing(name):
        return f"Is anyone wearing {name if is_plural else f'a {name}'}? Answer yes or no."
    return f"{'Are there' if is_plural else 'Is there a'} {name} in this photo?"


def build_rationality_prompt(query: RationalityQuery, option: str) -> str:
    """Ask whether `option` is plausible. It is last, so the prompts of `query` share a prefix."""
    questions = {"shape": "Could such a place have a", "color": f"Can a {query.name} be"}
    question = f"{questions[query.kind]} {option}?"
    return f"A photo shows: {query.description}\nAnswer yes or no. {question}"
