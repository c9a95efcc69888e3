"""CLIP embeddings through open_clip, and sentence embeddings as the fallback."""

from abc import abstractmethod
from collections.abc import Sequence
from hashlib import sha256
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ModelError
from .. import devices
from ..lifecycle import run_on_device
from .base import VisionModel

if TYPE_CHECKING:
    from PIL.Image import Image

_TEXTS_PER_BATCH, _TEXT_CACHE_SIZE, _IMAGE_CACHE_SIZE = 64, 8192, 64


class _CachingEmbedder(VisionModel):
    """Embeds text on the CPU in full precision, where a vector does not depend on its batch."""

    def __init__(self, name: str, device: str = "auto") -> None:
        super().__init__(name, device)
        self._text_cache: dict[str, NDArray[np.float32]] = {}
        # The crop that confirms an object's name is embedded again for its relevance.
        self._image_cache: dict[object, NDArray[np.float32]] = {}

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return a unit vector for each of `texts`."""
        with self._lock:
            if len(self._text_cache) > _TEXT_CACHE_SIZE:
                self._text_cache.clear()
            missing = sorted(set(texts) - self._text_cache.keys(), key=lambda t: (len(t), t))
            for batch in batched(missing, _TEXTS_PER_BATCH):
                self._text_cache.update(zip(batch, self._embed_batch(list(batch)), strict=True))
            return np.stack([self._text_cache[text] for text in texts])

    @abstractmethod
    def _embed_batch(self, texts: list[str]) -> NDArray[np.float32]: ...


class ClipEmbedder(_CachingEmbedder):
    """Named as ARCHITECTURE:WEIGHTS, such as ViT-B-32-quickgelu:openai. WEIGHTS may be a file."""

    supports_images = True

    @run_on_device
    def embed_images(self, images: Sequence["Image"]) -> NDArray[np.float32]:
        """Embed `images` as one batch. In half precision, its size can affect the rounding."""
        import torch

        model, transform, _ = self.load()
        dtype, cache = devices.get_auxiliary_dtype(self.device_choice), self._image_cache
        keys = [(image.size, sha256(image.tobytes()).digest()) for image in images]
        if missing := {k: image for k, image in zip(keys, images, strict=True) if k not in cache}:
            pixels = torch.stack([transform(image) for image in missing.values()])
            computed = _normalize_vectors(model.visual(pixels.to(self.device, dtype)))
            cache.update(zip(missing, computed, strict=True))
        vectors = np.stack([cache[key] for key in keys])
        while len(cache) > _IMAGE_CACHE_SIZE:
            del cache[next(iter(cache))]
        return vectors

    @run_on_device
    def _embed_batch(self, texts: list[str]) -> NDArray[np.float32]:
        model, _, tokenizer = self.load()
        tokens = tokenizer(texts)
        if getattr(model, "text_pool_type", None) != "argmax" or model.attn_mask is None:
            return _normalize_vectors(model.encode_text(tokens))
        # Attention is causal, so dropping the padding to 77 tokens changes only the cost.
        ends = tokens.argmax(-1)
        length = int(ends.max()) + 1
        states = model.token_embedding(tokens[:, :length]) + model.positional_embedding[:length]
        states = model.transformer(states, attn_mask=model.attn_mask[:length, :length])
        pooled = model.ln_final(states[range(len(texts)), ends])
        return _normalize_vectors(pooled @ model.text_projection)

    def _load_components(self) -> tuple[Any, Any, Any]:
        import open_clip
        from transformers.initialization import no_init_weights

        from ..onednn import optimize_for_cpu

        architecture, _, weights = self.name.partition(":")
        if pretrained_config := open_clip.get_pretrained_cfg(architecture, weights):
            # Download first: the library reports a failed download like any other error.
            open_clip.download_pretrained(pretrained_config)
        with no_init_weights():  # Random initialization takes longer than reading the weights.
            model, transform = open_clip.create_model_from_pretrained(architecture, weights)
        tower, model.visual = model.visual, None
        optimize_for_cpu(model.eval())
        model.visual = self._optimize_module(tower)
        return model, transform, open_clip.get_tokenizer(architecture)


class SentenceEmbedder(_CachingEmbedder):
    """A sentence-transformers model. It compares an object's name instead of its pixels."""

    supports_images = False

    def embed_images(self, images: Sequence["Image"]) -> NDArray[np.float32]:
        raise ModelError(f"{self.name} reads text only. Choose a CLIP model to embed images.")

    @run_on_device
    def _embed_batch(self, texts: list[str]) -> NDArray[np.float32]:
        model, tokenizer = self.load()
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        return _normalize_vectors(states.sum(1))

    def _load_components(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoTokenizer

        model = self._load_pretrained(AutoModel)
        if model.config.sub_configs:
            raise ValueError("name a CLIP model as open_clip does, as ViT-B-32-quickgelu:openai.")
        return model, AutoTokenizer.from_pretrained(self.name)


def _normalize_vectors(vectors: Any) -> NDArray[np.float32]:
    values = vectors.float().cpu().numpy()
    return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True), dtype=np.float32)
