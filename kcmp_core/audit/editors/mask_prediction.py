"""The segmenter's masks for the editor's prompts, from cached embeddings. Nothing is stored."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...imaging.geometry import MaskArray, compute_bounding_box, compute_mask_iou, pack_mask
from ...protocols import MaskPrompt, Segmenter
from ...storage.metadata import LINEUP
from ...storage.store import Store
from ...types.photo import Box, Mask
from ...utils.hashing import hash_json
from ..execution.model_roles import ModelRoles

SAME_MASK_IOU = 0.8  # Two prompts on one object give masks that differ along the edge.
_EMBEDDING_CACHE_SIZE = 6  # Each takes up to 17 MB.
# SAM can score a crisp part, such as a ball's stripe, above the whole. So the default candidate is
# the largest whose predicted IoU is at least this fraction of the highest. Below it, SAM's masks
# are often ragged.
_MIN_RELATIVE_SCORE = 0.85


@dataclass(frozen=True, slots=True)
class MaskCandidate:
    """One of the nested masks at a point: an object, a part of it, or a part of that part."""

    mask: Mask
    box: Box
    is_default: bool


class MaskPredictor:
    """Runs the segmenter of `models` on the photos of `store`."""

    def __init__(self, store: Store, models: ModelRoles) -> None:
        self._store, self._models = store, models
        self._embeddings: OrderedDict[str, tuple[Segmenter, object]] = OrderedDict()
        self._embedding_lock, self._candidate_lock = threading.Lock(), threading.Lock()
        # A click follows the preview of its point, and a choice of candidate follows the click.
        self._last_candidates: dict[tuple[str, int, int], tuple[MaskCandidate, ...]] = {}

    def predict_mask(self, photo_id: str, prompt: MaskPrompt) -> MaskArray:
        """Return the best mask for `prompt` in `photo_id`."""
        segmenter, embedding = self.get_embedding(photo_id)
        return segmenter.segment(embedding, [prompt])[0][0]

    def predict_candidates(
        self, photo_id: str, x: int, y: int, encode: bool
    ) -> tuple[MaskCandidate, ...]:
        """Return the distinct masks at (`x`, `y`) in `photo_id`, from the largest.

        Without `encode`, there are none until the embedding is cached, so no GPU is used.
        """
        key = self._compute_key(photo_id)
        if not (cached := self.get_embedding(photo_id) if encode else self._embeddings.get(key)):
            return ()
        segmenter, embedding = cached
        with self._candidate_lock:  # A click waits for the preview of its point, and reuses it.
            if (key, x, y) not in self._last_candidates:
                candidates = build_candidates(segmenter.segment_candidates(embedding, x, y))
                self._last_candidates = {(key, x, y): candidates}
            return self._last_candidates[key, x, y]

    def get_embedding(self, photo_id: str) -> tuple[Segmenter, object]:
        """Return the segmenter and its embedding of `photo_id`, computing it if necessary."""
        key = self._compute_key(photo_id)
        # A cache hit takes no lock, so that encoding another photo does not delay a click.
        if cached := self._embeddings.get(key):
            with suppress(KeyError):
                self._embeddings.move_to_end(key)
            return cached
        with self._embedding_lock:
            if key not in self._embeddings:
                segmenter = self._models.open_toolkit().segmenter
                embedding = segmenter.encode(self._store.load_image(photo_id))
                self._embeddings[key] = segmenter, embedding
                if len(self._embeddings) > _EMBEDDING_CACHE_SIZE:
                    self._embeddings.popitem(last=False)
            return self._embeddings[key]

    def _compute_key(self, photo_id: str) -> str:
        return hash_json(photo_id, self._store.get_field(LINEUP).segmenter)


def build_candidates(scored_masks: Sequence[tuple[MaskArray, float]]) -> tuple[MaskCandidate, ...]:
    """Drop the empty and duplicate `scored_masks`, sort the rest by area, and mark the default."""
    distinct: list[tuple[int, float, Mask, Box]] = []
    for pixels, score in sorted(scored_masks, key=lambda scored: -scored[1]):
        box, mask = compute_bounding_box(pixels), pack_mask(pixels)
        if box and all(compute_mask_iou(mask, other) < SAME_MASK_IOU for *_, other, _ in distinct):
            distinct.append((int(pixels.sum()), score, mask, box))
    if not distinct:
        return ()
    min_score = _MIN_RELATIVE_SCORE * distinct[0][1]
    distinct.sort(key=lambda entry: -entry[0])
    default = next((mask for _, score, mask, _ in distinct if score >= min_score), distinct[0][2])
    return tuple(MaskCandidate(mask, box, mask is default) for *_, mask, box in distinct)
