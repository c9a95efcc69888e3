"""`prepare --random-weights`: a large GPU's default models at real size, with no download.

Every model does its real computation. Random weights find nothing, so the texts, boxes and masks
are then replaced by those of a street with six objects, from which the later steps follow.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kcmp_core.lexicon import nouns
from kcmp_core.lexicon.colors import COLORS
from kcmp_core.models import devices
from kcmp_core.models.vision.detectors import BoxDetector
from kcmp_core.models.vision.embedders import ClipEmbedder
from kcmp_core.models.vision.segmenters import SamSegmenter
from kcmp_core.protocols import Detection, MaskPrompt, Toolkit
from kcmp_core.types.generation import Reply, Request

from . import random_models
from .workload import REPLY_TOKENS, generate_jpeg, time_call

_NAMES = ("dog", "bicycle", "bench", "umbrella", "car", "suitcase")
_DESCRIPTION = "A dog sits on a bench by a bicycle, a car, a suitcase and an umbrella in a street."
_CLIP_ARCHITECTURE = "ViT-L-14-336-quickgelu"
_WARM_UP_PHOTOS = 2


class _ScriptedHelper(random_models.RandomModel):
    def ask(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        originals = {}
        for request in requests:
            limit = min(request.sampling.max_tokens, REPLY_TOKENS)
            limited = replace(request, sampling=replace(request.sampling, max_tokens=limit))
            originals[limited] = request
        for request, reply in super().ask(originals):
            text = _DESCRIPTION if request.sampling.max_tokens == REPLY_TOKENS else _NAMES[0]
            # The first continuation wins, which for a question about presence is "Yes".
            likelihoods = tuple(-5.0 * bool(index) for index in range(len(reply.likelihoods)))
            yield originals[request], replace(reply, text=text, likelihoods=likelihoods)


class _ScriptedDetector(BoxDetector):
    open_vocabulary = True

    def detect(self, image: Image.Image, names: Sequence[str]) -> list[Detection]:
        super().detect(image, names)
        corners = [(left, top) for left in (20, 230, 440) for top in (30, 260)]
        return [
            Detection(name, (left, top, left + 170, top + 180), 1.0)
            for name, (left, top) in zip(_NAMES, corners, strict=True)
        ]


class _ScriptedSegmenter(SamSegmenter):
    def segment(self, encoded: Any, prompts: Sequence[MaskPrompt]) -> list[tuple[Any, float]]:
        masks = [np.zeros_like(mask) for mask, _ in super().segment(encoded, prompts)]
        for mask, prompt in zip(masks, prompts, strict=True):
            left, top, right, bottom = prompt.box or (0, 0, 0, 0)
            mask[top:bottom, left:right] = True
        return [(mask, 0.95) for mask in masks]


class _ScriptedEmbedder(ClipEmbedder):
    def embed_images(self, images: Sequence[Image.Image]) -> Any:
        return 1e-3 * super().embed_images(images)  # So short that it overrules no label.


def measure_random_models(
    prepare_photos: Callable[[Mapping[str, Image.Image], Toolkit], int],
    photo_count: int,
    device: str,
) -> dict[str, object]:
    """Time `prepare_photos`, which returns a probe count, on `photo_count` photos on `device`."""
    import torch

    images = [
        (f"photo{index}", Image.open(BytesIO(generate_jpeg(index))).copy())
        for index in range(_WARM_UP_PHOTOS + photo_count)
    ]
    with tempfile.TemporaryDirectory() as directory:
        toolkit = _create_toolkit(Path(directory), device)
        (warm_up_seconds, _), (seconds, probe_count) = (
            time_call(partial(prepare_photos, dict(part), toolkit))
            for part in (images[:_WARM_UP_PHOTOS], images[_WARM_UP_PHOTOS:])
        )
    gpu = devices.resolve_device(device)
    return {
        "seconds_per_photo": round(seconds / photo_count, 2),
        "warm_up_seconds": round(warm_up_seconds, 1),
        "photos": photo_count,
        "kept_probes": probe_count,
        "peak_gigabytes": round(torch.cuda.max_memory_reserved(gpu) / devices.GIGABYTE, 1),
        "device": torch.cuda.get_device_name(gpu),
    }


def _create_toolkit(directory: Path, device: str) -> Toolkit:
    import open_clip
    import torch
    import transformers as hf

    words = [*(entry.name for entry in nouns.load_entries()), *COLORS, "yes", "no", _DESCRIPTION]
    helper, detector, segmenter, clip = (
        directory / n for n in ("helper", "dino", "sam", "clip.pt")
    )
    random_models.write_config("qwen3-vl-4b", [*words, *map(str.capitalize, words)], helper)
    with torch.device(devices.resolve_device(device)):
        hf.AutoModelForZeroShotObjectDetection.from_config(_build_llmdet_config()).save_pretrained(
            detector
        )
        hf.Sam2Model(_build_sam_config()).save_pretrained(segmenter)
        torch.save(open_clip.create_model(_CLIP_ARCHITECTURE, device=device).state_dict(), clip)
    # The model finds its phrases by BERT's IDs of the special tokens and the period.
    vocabulary = {f"[unused{index}]": index for index in range(2000)}
    special = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103, ".": 1012}
    vocabulary = {t: i for t, i in vocabulary.items() if i not in special.values()} | special
    tokenizer = hf.BertTokenizer(vocab=vocabulary)
    hf.GroundingDinoProcessor(hf.GroundingDinoImageProcessor(), tokenizer).save_pretrained(detector)
    torch.cuda.empty_cache()
    return Toolkit(
        _ScriptedHelper(helper, dtype="support", device=device),
        _ScriptedDetector(str(detector), device),
        _ScriptedSegmenter(str(segmenter), device),
        _ScriptedEmbedder(f"{_CLIP_ARCHITECTURE}:{clip}", device),
    )


def _build_llmdet_config() -> Any:
    import transformers as hf

    swin_base = hf.SwinConfig(
        embed_dim=128,
        depths=[2, 2, 18, 2],
        num_heads=[4, 8, 16, 32],
        window_size=12,
        out_indices=[2, 3, 4],
    )
    return hf.MMGroundingDinoConfig(backbone_config=swin_base)


def _build_sam_config() -> Any:
    import transformers as hf

    hiera_large = hf.Sam2HieraDetConfig(
        hidden_size=144,
        num_attention_heads=2,
        blocks_per_stage=[2, 6, 36, 4],
        embed_dim_per_stage=[144, 288, 576, 1152],
        num_attention_heads_per_stage=[2, 4, 8, 16],
        window_size_per_stage=[8, 4, 16, 8],
        global_attention_blocks=[23, 33, 43],
    )
    vision = hf.Sam2VisionConfig(
        backbone_config=hiera_large, backbone_channel_list=[1152, 576, 288, 144]
    )
    return hf.Sam2Config(vision_config=vision)
