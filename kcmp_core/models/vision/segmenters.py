"""SAM 2.1 segmentation, through transformers or through Meta's `sam2` package."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from ...errors import ModelError
from ...protocols import MaskPrompt
from ..lifecycle import run_on_device
from ..local.checkpoint import find_checkpoint
from .base import VisionModel

type _ScoredMasks = list[tuple[NDArray[np.bool_], float]]

FULL_SIDE, CPU_SIDE = 1024, 640
_PROMPTS_PER_BATCH = 8
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, slots=True)
class _ImageEmbedding:
    features: list[Any]  # On the CPU, so that it can be pickled, and decoded without a GPU.
    size: tuple[int, int]


class SamSegmenter(VisionModel):
    """transformers' Sam2Model, on images resized to a square of `side` pixels."""

    def __init__(self, name: str, device: str = "auto", *, side: int | None = None) -> None:
        super().__init__(name, device)
        self._side = side or (CPU_SIDE if self.device == "cpu" else FULL_SIDE)

    def check_loadable(self) -> None:
        """Find the checkpoint without loading it, since an audit may need no masks."""
        find_checkpoint(self.name)

    @run_on_device
    def encode(self, image: Image) -> object:
        """Return the embedding of `image`, for `segment`."""
        from torchvision.transforms.functional import normalize, to_tensor

        encoder = self.load()[0]
        square = image.convert("RGB").resize((self._side, self._side), Resampling.BILINEAR)
        pixels = normalize(to_tensor(square), _MEAN, _STD)[None]
        features = encoder.get_image_embeddings(pixels.to(encoder.device, encoder.dtype))
        return _ImageEmbedding([f.float().cpu().contiguous() for f in features], image.size)

    def segment(self, encoded: Any, prompts: Sequence[MaskPrompt]) -> _ScoredMasks:
        """Return a mask of the image `encoded`, and its predicted IoU, for each of `prompts`."""
        if len(prompts) == 1:  # A click is decoded on the CPU, and waits for no other work.
            return self._decode_masks(self.load()[1], encoded, prompts)
        masks = []
        with self.acquire_for_inference() as (_, _, decoder):
            for _, same_shape in groupby(prompts, key=lambda p: (len(p.points), not p.box)):
                for batch in batched(same_shape, _PROMPTS_PER_BATCH):
                    masks += self._decode_masks(decoder, encoded, batch)
        return masks

    def segment_candidates(self, encoded: Any, x: int, y: int) -> _ScoredMasks:
        """Return SAM's three masks at (`x`, `y`) of the image `encoded`, decoded on the CPU."""
        prompt = MaskPrompt(((x, y, True),))
        return self._decode_masks(self.load()[1], encoded, [prompt], best_only=False)

    def _decode_masks(
        self,
        decoder: Any,
        embedding: _ImageEmbedding,
        prompts: Sequence[MaskPrompt],
        best_only: bool = True,
    ) -> _ScoredMasks:
        import torch
        from torch.nn.functional import interpolate

        scale = self._side / torch.tensor(embedding.size * 2)
        inputs = {}
        if prompts[0].points:
            points = torch.tensor([[prompt.points for prompt in prompts]])
            inputs["input_points"] = points[..., :2] * scale[:2]
            inputs["input_labels"] = points[..., 2].int()
        if prompts[0].box:
            inputs["input_boxes"] = torch.tensor([[prompt.box for prompt in prompts]]) * scale
        with torch.inference_mode():
            output = decoder(
                image_embeddings=[feature.to(decoder.device) for feature in embedding.features],
                multimask_output=_is_ambiguous(prompts[0]),
                **{name: values.to(decoder.device) for name, values in inputs.items()},
            )
            if best_only:
                scores, best = output.iou_scores[0].max(-1)
                logits = output.pred_masks[0, range(len(prompts)), best]
            else:
                scores, logits = output.iou_scores[0].flatten(), output.pred_masks[0].flatten(0, 1)
            upscaled = interpolate(logits[None], embedding.size[::-1], mode="bilinear")
        return list(zip((upscaled[0] > 0).cpu().numpy(), scores.tolist(), strict=True))

    def _load_components(self) -> tuple[Any, Any, Any]:
        from transformers import Sam2Config, Sam2Model

        from ..onednn import optimize_for_cpu

        config_dict, _ = Sam2Config.get_config_dict(self.name)
        if config_dict.get("model_type") not in ("sam2", "sam2_video"):
            raise ValueError("it is not a SAM 2 model.")
        config = Sam2Config.from_dict(config_dict | {"model_type": "sam2"})
        config.prompt_encoder_config.image_size = self._side
        config.vision_config.backbone_feature_sizes = [[self._side // s] * 2 for s in (4, 8, 16)]
        model = self._load_pretrained(Sam2Model, config=config, dtype="float32")
        # The decoders keep full precision, or a click would be off by several pixels.
        tower, model.vision_encoder = model.vision_encoder, None
        click_decoder = batch_decoder = copy.deepcopy(model)
        if self.device != "cpu":
            batch_decoder = copy.deepcopy(model).to(self.device)
        model.vision_encoder = tower
        return self._optimize_module(model), optimize_for_cpu(click_decoder), batch_decoder


class CheckpointSegmenter(VisionModel):
    """One of Meta's .pt checkpoints, run by the `sam2` package."""

    @run_on_device
    def encode(self, image: Image) -> object:
        """Return a new predictor for `image`. Predictors hold one image, and share the weights."""
        model, predictor_class = self.load()
        # sam2 1.1 compiles its resizing with torch.jit.script, which torch 2.16 no longer has.
        with patch("torch.jit.script", lambda module: module, create=True):
            predictor = predictor_class(model)
        predictor.set_image(image.convert("RGB"))
        return predictor

    @run_on_device
    def segment(self, encoded: Any, prompts: Sequence[MaskPrompt]) -> _ScoredMasks:
        """Return a mask of the image `encoded`, and its predicted IoU, for each of `prompts`."""
        return [max(self._predict_masks(encoded, p), key=itemgetter(1)) for p in prompts]

    @run_on_device
    def segment_candidates(self, encoded: Any, x: int, y: int) -> _ScoredMasks:
        """Return SAM's three masks at (`x`, `y`) of the image `encoded`."""
        return self._predict_masks(encoded, MaskPrompt(((x, y, True),)))

    def _predict_masks(self, predictor: Any, prompt: MaskPrompt) -> _ScoredMasks:
        points = np.array(prompt.points) if prompt.points else None
        masks, scores, _ = predictor.predict(
            point_coords=None if points is None else points[:, :2],
            point_labels=None if points is None else points[:, 2],
            box=np.array(prompt.box) if prompt.box else None,
            multimask_output=_is_ambiguous(prompt),
        )
        return list(zip(masks > 0, scores.tolist(), strict=True))

    def _load_components(self) -> tuple[Any, Any]:
        path = Path(self.name).expanduser()
        match = re.search(r"(sam2(?:\.1)?)_hiera_([tsbl])", path.name)
        if match is None or not path.is_file():
            raise ModelError(
                f"{self.name} is not one of Meta's checkpoints. Give the path of the file under "
                "its original name, such as sam2.1_hiera_large.pt, which says what size it is."
            )
        try:
            from sam2.build_sam import build_sam2
            from sam2.sam2_image_predictor import SAM2ImagePredictor
        except ImportError as error:
            raise ModelError(
                f"{path.name} needs the sam2 package. Install it with pip install 'kcmp[sam2]'."
            ) from error
        version, size = match[1], match[2].replace("b", "b+")
        config = f"configs/{version}/{version}_hiera_{size}.yaml"
        return build_sam2(config, str(path), device=self.device), SAM2ImagePredictor


def _is_ambiguous(prompt: MaskPrompt) -> bool:
    """One point may mean a part or the whole, so SAM returns three masks and the best is used."""
    return prompt.box is None and len(prompt.points) == 1
