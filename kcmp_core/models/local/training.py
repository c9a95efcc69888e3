"""Fine-tune a model's language layers, on cached image features or with its vision tower."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from ...types.generation import LazyImage
from ...utils.files import write_atomically
from .. import devices
from .chat_template import ChatTemplate
from .checkpoint import find_checkpoint
from .image_prefix import ImageEncoder, ImagePrefix, build_encoder_outputs
from .loading import load_weights

_IGNORE_INDEX = -100
_VISION_RATIO = 0.1  # Of the learning rate, as in LLaVA-NeXT.


@dataclass(frozen=True)
class TrainingExample:
    image: LazyImage
    prompt: str
    reply: str


class Trainer:
    """The token embeddings stay frozen, and without `trains_vision` the tower and projection."""

    def __init__(
        self, name: str, feature_directory: Path, learning_rate: float, trains_vision: bool = False
    ) -> None:
        checkpoint = find_checkpoint(name)
        self._model, self._processor = load_weights(checkpoint, torch.float32, tiling=False)
        # On sequences this short, eager attention is faster than the fused kernel.
        self._model.set_attn_implementation({"text_config": "eager"})
        self._template = ChatTemplate(self._processor, self._model)
        # The audit runs the same tower at the same precision, so the two share cached features.
        tower, _ = load_weights(checkpoint, devices.get_auxiliary_dtype(), tiling=False)
        self._encoder = ImageEncoder(tower, self._template, feature_directory, OrderedDict())
        self._model.requires_grad_(False)
        self._trains_vision, decoder = trains_vision, self._model.get_decoder()
        self._layers = decoder.layers
        groups: list[dict[str, Any]] = [{"params": list(decoder.layers.parameters())}]
        if trains_vision:
            modules = self._model.model.children()
            vision = torch.nn.ModuleList(module for module in modules if module is not decoder)
            groups.append({"params": [*vision.parameters()], "lr": _VISION_RATIO * learning_rate})
            self._layers = torch.nn.ModuleList([decoder.layers, vision])
        self._layers.requires_grad_(True)
        self._optimizer = torch.optim.AdamW(groups, learning_rate, fused=True)

    def train_epoch(
        self, batches: Sequence[Sequence[TrainingExample]], on_step: Callable[[int], None]
    ) -> float:
        """Take a step for each of `batches`, call `on_step`, and return the mean loss."""
        total_loss, use_bfloat16 = 0.0, devices.get_auxiliary_dtype() == torch.bfloat16
        for step, batch in enumerate(batches, 1):
            prefixes = [self._encoder.get_prefix(example.image) for example in batch]
            with torch.autocast(self._model.device.type, torch.bfloat16, enabled=use_bfloat16):
                loss = self._compute_loss(batch, prefixes)
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            total_loss += loss.item()
            on_step(step)
        return total_loss / len(batches)

    def save_model(self, directory: Path) -> None:
        """Atomically write a checkpoint to `directory`, in bfloat16 like published models."""
        weights = {name: tensor.bfloat16() for name, tensor in self._model.state_dict().items()}
        with write_atomically(directory) as staging:
            self._model.save_pretrained(staging, state_dict=weights)
            self._processor.save_pretrained(staging)

    def save_state(self, path: Path, epoch_count: int) -> None:
        """Atomically write the training state after `epoch_count` epochs to `path`."""
        state = {"layers": self._layers.state_dict(), "optimizer": self._optimizer.state_dict()}
        with write_atomically(path) as staging:
            torch.save(state | {"passes": epoch_count}, staging)

    def restore_state(self, path: Path) -> int:
        """Load the training state from `path`, and return its epoch count."""
        state = torch.load(path, map_location=devices.resolve_device(), weights_only=True)
        self._layers.load_state_dict(state["layers"])
        self._optimizer.load_state_dict(state["optimizer"])
        return int(state["passes"])

    def _load_pixels(self, batch: Sequence[TrainingExample]) -> dict[str, Any]:
        rows = [self._template.build_inputs(e.prompt, e.image.load()) for e in batch]
        names = (name for name in rows[0] if name.startswith("pixel_"))
        return {n: torch.cat([row[n] for row in rows]).to(self._model.device) for n in names}

    def _compute_loss(self, batch: Sequence[TrainingExample], prefixes: list[ImagePrefix]) -> Any:
        sequences, labels = [], []
        for example, prefix in zip(batch, prefixes, strict=True):
            prompt = prefix.tokens + self._template.encode_prompt(example.prompt, True)
            reply = self._template.encode_reply(example.prompt, True, example.reply)
            reply += self._template.eos_tokens[:1]
            sequences.append(torch.tensor(prompt + reply[:-1]))
            labels.append(torch.tensor([_IGNORE_INDEX] * (len(prompt) - 1) + reply))
        like = self._model.get_input_embeddings().weight
        if self._trains_vision:
            image_inputs = self._load_pixels(batch)
        else:
            image_inputs = {"mm_encoder_outputs": build_encoder_outputs(prefixes, like)}
        # Right padding needs no mask, because causal attention never reaches it.
        states = self._model.model(
            input_ids=pad_sequence(sequences, batch_first=True).to(like.device),
            use_cache=False,
            **image_inputs,
        ).last_hidden_state
        targets = pad_sequence(labels, batch_first=True, padding_value=_IGNORE_INDEX).to(
            like.device
        )
        is_scored = targets != _IGNORE_INDEX
        return cross_entropy(self._model.lm_head(states[is_scored]).float(), targets[is_scored])
