"""Choose the vision models by hardware, with a fallback for each that cannot be downloaded."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from ...config import Lineup
from ...errors import ModelUnavailableError
from ...protocols import ChatModel, Toolkit
from .. import devices
from ..local.checkpoint import make_unavailable_error
from .detectors import BoxDetector
from .embedders import ClipEmbedder, SentenceEmbedder
from .segmenters import CheckpointSegmenter, SamSegmenter

_DETR = "facebook/detr-resnet-50"
_SMALL_SAM = "facebook/sam2.1-hiera-tiny"
_SMALL_CLIP = "ViT-B-32-quickgelu:openai"
_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Each role's default, then its fallbacks. The roles are in the order of the fields of `Toolkit`.
_SMALL_MODELS = {
    "detector": ("iSEE-Laboratory/llmdet_tiny", _DETR),
    "segmenter": (_SMALL_SAM,),
    "clip": (_SMALL_CLIP, _SENTENCE_MODEL),
}
_LARGE_MODELS = {
    "detector": ("iSEE-Laboratory/llmdet_base", _DETR),
    "segmenter": ("facebook/sam2.1-hiera-large", _SMALL_SAM),
    "clip": ("ViT-L-14-336-quickgelu:openai", _SMALL_CLIP, _SENTENCE_MODEL),
}
_WEIGHTS_FILE = "model.safetensors"
_LARGE_MODEL_GIGABYTES = 11
_LIMITATIONS = {
    _DETR: " It knows only 80 kinds of object.",
    _SENTENCE_MODEL: " Relevance compares names, not pixels.",
}


def create_toolkit(
    lineup: Lineup, helper: ChatModel, pinned: Mapping[str, str]
) -> tuple[Toolkit, dict[str, str], list[str]]:
    """Return a toolkit with `helper`, the model name for each role, and a notice per fallback.

    A model that `lineup` names, or that the audit has used before (`pinned`), is never replaced.
    """
    is_large = devices.get_accelerator_gigabytes(lineup.device) >= _LARGE_MODEL_GIGABYTES
    names, notices = {}, []
    for role, candidates in (_LARGE_MODELS if is_large else _SMALL_MODELS).items():
        requested = getattr(lineup, role)
        name = requested or pinned.get(role) or _find_available(role, candidates, lineup.device)
        names[role] = name
        if not requested and name in candidates[1:]:
            notices.append(
                f"The {'CLIP model' if role == 'clip' else role} {candidates[0]} could not be "
                f"downloaded, so {name} stands in for the whole audit.{_LIMITATIONS.get(name, '')}"
            )
    models = (_get_model(role, name, lineup.device) for role, name in names.items())
    return Toolkit(helper, *models), names, notices


def _find_available(role: str, candidates: tuple[str, ...], device: str) -> str:
    for name in candidates[:-1]:
        with suppress(ModelUnavailableError):
            _get_model(role, name, device).check_loadable()
            if role != "clip":  # Their check reads only the config, which may be cached alone.
                _check_weights_available(name)
            return name
    _get_model(role, candidates[-1], device).check_loadable()
    return candidates[-1]


def _check_weights_available(name: str) -> None:
    """Raise ModelUnavailableError unless the weights of `name` are cached or can be downloaded."""
    if not isinstance(try_to_load_from_cache(name, _WEIGHTS_FILE), str):
        try:
            get_hf_file_metadata(hf_hub_url(name, _WEIGHTS_FILE))
        except Exception as error:  # The Hub's errors and its HTTP client's share no base class.
            raise make_unavailable_error(name) from error


@lru_cache(maxsize=8)  # All audits share one copy of each model.
def _get_model(role: str, name: str, device: str) -> Any:
    if role == "detector":
        return BoxDetector(name, device)
    if role == "segmenter":
        return (CheckpointSegmenter if name.endswith(".pt") else SamSegmenter)(name, device)
    architecture, colon, _ = name.partition(":")
    is_clip = colon and len(architecture) > 1  # A single letter is a Windows drive.
    return (ClipEmbedder if is_clip else SentenceEmbedder)(name, device)
