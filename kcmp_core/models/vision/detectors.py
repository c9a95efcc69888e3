"""Object detection with an open or a fixed vocabulary."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...protocols import Detection
from ..lifecycle import run_on_device
from ..local.checkpoint import find_checkpoint
from .base import VisionModel

if TYPE_CHECKING:
    from PIL.Image import Image

# Boxes below these scores are noise. Any other counts at least as a visible object.
_FIXED_THRESHOLD, _OPEN_THRESHOLD = 0.5, 0.3
_CPU_SIZE = {"shortest_edge": 480, "longest_edge": 800}
_OPEN_VOCABULARY_TYPES = ("grounding-dino", "mm-grounding-dino")


class BoxDetector(VisionModel):
    """LLMDet or Grounding DINO, which search for given names, or any DETR-like detector.

    Confidence has one scale for both kinds: 0.5 at the kind's threshold, and 1 at certainty.
    """

    def check_loadable(self) -> None:
        """Find the checkpoint without loading it, since an audit may need no detections."""
        find_checkpoint(self.name)

    @property
    def open_vocabulary(self) -> bool:
        return self.load()[0].config.model_type in _OPEN_VOCABULARY_TYPES

    @run_on_device
    def detect(self, image: "Image", names: Sequence[str]) -> list[Detection]:
        """Return the objects in `image`. A fixed-vocabulary model ignores `names`."""
        import torch
        from transformers.image_transforms import center_to_corners_format

        if not self.open_vocabulary:
            labels, scores, boxes = self._detect_classes(image)
        elif names:
            labels, scores, boxes = self._detect_names(image, names)
        else:
            return []
        extent = torch.tensor(image.size * 2)
        corners = center_to_corners_format(boxes.float().cpu()).clamp(0, 1) * extent
        rows = zip(labels, scores.tolist(), corners.round().int().tolist(), strict=True)
        return [
            Detection(label, (left, top, right, bottom), round(score, 3))
            for label, score, (left, top, right, bottom) in rows
            if score >= _FIXED_THRESHOLD and left < right and top < bottom
        ]

    def _detect_classes(self, image: "Image") -> tuple[list[str], Any, Any]:
        model, processor = self.load()
        size = {"size": _CPU_SIZE} if self.device == "cpu" else {}
        inputs = processor(images=image, return_tensors="pt", **size)
        output = model(**inputs.to(model.device, model.dtype))
        logits, labels = output.logits[0].float(), model.config.id2label
        # DETR has an extra "no object" class; its successors score each class independently.
        probs = logits.softmax(-1)[:, :-1] if logits.shape[-1] > len(labels) else logits.sigmoid()
        scores, classes = probs.max(-1)
        return [labels[index] for index in classes.tolist()], scores, output.pred_boxes[0]

    def _detect_names(self, image: "Image", names: Sequence[str]) -> tuple[list[str], Any, Any]:
        import torch

        model, processor = self.load()
        phrases = [name.replace(".", " ").replace("?", " ") for name in names]
        limits = {"truncation": True, "max_length": model.config.max_text_len}
        inputs = processor(images=image, text=[phrases], return_tensors="pt", **limits)
        output = model(**inputs.to(model.device))
        # The library's post-processing joins parts of different names into one label, so score
        # each name over its own tokens, which lie between the periods.
        tokens = inputs["input_ids"][0, 1:-1]
        is_period = tokens == processor.tokenizer.convert_tokens_to_ids(".")
        name_ids = torch.where(is_period, -1, is_period.cumsum(0))
        spans = (name_ids[:, None] == torch.arange(len(names), device=name_ids.device)).float()
        probs = output.logits[0, :, 1 : 1 + len(tokens)].sigmoid()
        scores, best = (probs @ spans / spans.sum(0).clamp(min=1)).max(-1)
        scores = _FIXED_THRESHOLD + (scores - _OPEN_THRESHOLD) * 1.25
        return [names[index] for index in best.tolist()], scores.clamp(max=1), output.pred_boxes[0]

    def _load_components(self) -> tuple[Any, Any]:
        import transformers as hf

        processor = hf.AutoProcessor.from_pretrained(self.name)
        if hf.AutoConfig.from_pretrained(self.name).model_type in _OPEN_VOCABULARY_TYPES:
            # Deformable attention samples at positions that half precision cannot represent.
            model = self._load_pretrained(hf.AutoModelForZeroShotObjectDetection, dtype="float32")
            return model.to(self.device), processor
        model = self._load_pretrained(hf.AutoModelForObjectDetection)
        return self._optimize_module(model), processor
