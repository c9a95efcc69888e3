"""Models on Hugging Face ZeroGPU, where a GPU exists only inside a `spaces.GPU` call.

Such a call runs in a fork with pickled arguments. So models are loaded before the app starts,
a call does a pipeline step for several photos, and results return to the parent to be stored.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import spaces  # Must be imported before torch initializes CUDA.

from ..config import Lineup
from ..errors import KcmpError, ModelError, ModelUnavailableError
from ..protocols import ChatModel, MaskPrompt, Toolkit
from ..types.generation import LazyImage, ModelInfo, Reply, Request
from . import devices, factory
from .gpu_queue import GpuTaskQueue, RemoteToolkit
from .specs import parse_spec
from .vision import factory as vision_factory

# A call is refused if it reserves more than the remaining quota, and aborted if it overruns. The
# first calls reserve time by these estimates, and later ones by the measured durations.
_STEP_SECONDS, _IMAGE_SECONDS, _QUERY_SECONDS = 8.0, 1.0, 0.08
_STARTUP_SECONDS, _SAFETY_FACTOR, _MAX_CALL_SECONDS = 4, 1.5, 60
# A visitor also has a limited number of calls a day, so batches are large.
_BATCH_SECONDS, _MAX_BATCH_SIZE, _MIN_SPLIT_SIZE = 24, 320, 64
_OVERHEAD_QUERIES = 16  # A batch of one takes as many forward passes as a full batch.
_VISION_ROLES = ("detector", "segmenter", "embedder")

_models: dict[str, Any] = {}  # By role, or by a chat model's key. A fork inherits them.
_seconds_per_unit: dict[str, float] = {}


class _QuotaError(ModelError):
    """Less of the visitor's quota remains than the call reserves."""


@dataclass(frozen=True)
class _ToolkitPlaceholder:
    """Replaces the toolkit, which cannot be pickled, in the arguments of a GPU call."""

    helper_key: str


def _compute_reservation(seconds: float, _: object) -> int:
    """`spaces` multiplies the result by a factor for the card, on which `seconds` was measured."""
    from spaces.zero.config import get_config

    reserved = min(_MAX_CALL_SECONDS, _STARTUP_SECONDS + _SAFETY_FACTOR * seconds)
    return math.ceil(reserved / get_config()["duration_factor"])


@spaces.GPU(duration=_compute_reservation)
def _run_in_fork(seconds: float, task: "partial[Any]") -> tuple[Any, float]:
    def resolve_placeholder(value: Any) -> Any:
        if not isinstance(value, _ToolkitPlaceholder):
            return value
        return Toolkit(_models[value.helper_key], *(_models[role] for role in _VISION_ROLES))

    start_time = time.monotonic()
    try:
        result = _map_arguments(task, resolve_placeholder)()
    except KcmpError as error:
        result = error  # If raised, it would reach the parent without its message.
    return result, time.monotonic() - start_time


def _map_arguments(task: "partial[Any]", transform: Callable[[Any], Any]) -> "partial[Any]":
    kwargs = {name: transform(value) for name, value in task.keywords.items()}
    return partial(task.func, *map(transform, task.args), **kwargs)


def _run_on_gpu(
    queue: GpuTaskQueue, task: "partial[Any]", timing_key: str, estimate: float, unit_count: int = 1
) -> Any:
    estimate = _seconds_per_unit.get(timing_key, estimate)
    try:
        result, seconds = queue.submit_and_wait(partial(_run_in_fork, estimate * unit_count, task))
    except KcmpError:
        raise
    except Exception as error:  # Usually the visitor's daily quota.
        message = str(getattr(error, "message", error)).strip().rstrip(".")
        if cause := getattr(error, "exception", None):  # The message has only its type.
            message = f"{type(cause).__name__}: {str(cause).partition('\n')[0][:300].rstrip('.')}"
        elif "runs limit" in message:
            message += ", which counts GPU calls a day, however short they are"
        elif "aborted" in message:
            _seconds_per_unit[timing_key] = 2 * estimate
        raise (_QuotaError if "s left" in message else ModelError)(
            f"The shared GPU did not do the work: {message}. "
            "Everything so far is stored: resume later, or export the audit."
        ) from error
    # Lower the estimate slowly: one fast photo does not predict the next.
    _seconds_per_unit[timing_key] = max(seconds / unit_count, 0.8 * estimate)
    if isinstance(result, KcmpError):
        raise result
    return result


def _get_batch_size(timing_key: str, estimate: float) -> int:
    size = _BATCH_SECONDS / _seconds_per_unit.get(timing_key, estimate)
    return max(1, min(_MAX_BATCH_SIZE, int(size)))


def _run_tasks(tasks: Sequence[partial[Any]], toolkit: Any) -> list[Any]:
    return [task(tools=toolkit) for task in tasks]


def _call_method(model_key: str, name: str, *args: Any, **kwargs: Any) -> Any:
    result = getattr(_models[model_key], name)(*args, **kwargs)
    return [reply for _, reply in result] if name == "ask" else result


def _make_picklable(requests: Sequence[Request]) -> list[Request]:
    """Render each image once, because the function that renders it cannot be pickled."""
    images = dict.fromkeys(request.picture for request in requests)
    rendered: dict[LazyImage | None, LazyImage] = {
        image: replace(image, load=partial(copy, image.load())) for image in images if image
    }
    return [replace(request, picture=rendered.get(request.picture)) for request in requests]


@dataclass(frozen=True)
class _ChatModelProxy:
    info: ModelInfo
    task_queue: GpuTaskQueue

    def ask(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        remaining = iter(requests)
        while batch := list(islice(remaining, _get_batch_size(self.info.key, _QUERY_SECONDS))):
            yield from self._ask_batch(batch)

    def _ask_batch(self, batch: list[Request]) -> Iterator[tuple[Request, Reply]]:
        key, unit_count = self.info.key, len(batch) + _OVERHEAD_QUERIES
        task = partial(_call_method, key, "ask", _make_picklable(batch))
        try:
            replies = _run_on_gpu(self.task_queue, task, key, _QUERY_SECONDS, unit_count)
        except _QuotaError:
            if len(batch) < _MIN_SPLIT_SIZE:
                raise
            yield from self._ask_batch(batch[: len(batch) // 2])
            yield from self._ask_batch(batch[len(batch) // 2 :])
        else:
            yield from zip(batch, replies, strict=True)


class _VisionModelProxy:
    """A detector or a segmenter that is used outside a pipeline step."""

    def __init__(self, role: str, task_queue: GpuTaskQueue) -> None:
        self._role, self._task_queue = role, task_queue

    def __getattr__(self, name: str) -> Any:
        def call_on_gpu(*args: Any, **kwargs: Any) -> Any:
            task = partial(_call_method, self._role, name, *args, **kwargs)
            return _run_on_gpu(self._task_queue, task, f"{self._role} {name}", _IMAGE_SECONDS)

        attribute = getattr(_models[self._role], name)
        return call_on_gpu if callable(attribute) else attribute

    def segment(self, encoded: object, prompts: Sequence[MaskPrompt]) -> Any:
        # A single prompt is decoded on the CPU, and so uses none of the visitor's GPU quota.
        return [_models[self._role].segment(encoded, [prompt])[0] for prompt in prompts]

    def segment_candidates(self, encoded: object, x: int, y: int) -> Any:
        return _models[self._role].segment_candidates(encoded, x, y)  # Also on the CPU.


@dataclass(frozen=True)
class _ZeroGpuToolkit(RemoteToolkit):
    task_queue: GpuTaskQueue

    def run_in_gpu_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key, task = self.helper.info.key, partial(function, *args, **kwargs)
        if key not in _models:  # Waiting for an API helper must not use GPU quota.
            return task()
        placeholder = _ToolkitPlaceholder(key)
        task = _map_arguments(task, lambda value: placeholder if value is self else value)
        step_name = getattr(task.func, "__name__", "step")
        return _run_on_gpu(self.task_queue, task, f"{key} {step_name}", _STEP_SECONDS)

    def iter_task_results(self, tasks: Sequence[partial[Any]]) -> Iterator[Any]:
        if (key := self.helper.info.key) not in _models:
            yield from (task(tools=self) for task in tasks)
            return
        max_size = len(tasks)
        while tasks:
            timing_key = f"{key} {tasks[0].func.__name__}"
            batch = tasks[: min(max_size, _get_batch_size(timing_key, _STEP_SECONDS))]
            call = partial(_run_tasks, batch, _ToolkitPlaceholder(key))
            try:
                yield from _run_on_gpu(self.task_queue, call, timing_key, _STEP_SECONDS, len(batch))
                tasks = tasks[len(batch) :]
            except _QuotaError:
                if not (max_size := len(batch) // 2):
                    raise


def create_model(spec: str, *, task_queue: GpuTaskQueue, **options: Any) -> ChatModel:
    """Return the model for `spec` and `options`. A local one runs through `task_queue`."""
    if not parse_spec(spec).provider.is_local:
        return factory.create_model(spec, **options)
    info = _get_shared_model(spec).info
    if info.key not in _models:
        raise ModelUnavailableError(f"{spec} was not loaded when this Space started.")
    return _ChatModelProxy(info, task_queue)


def create_toolkit(
    lineup: Lineup, helper: ChatModel, pinned: Mapping[str, str], *, task_queue: GpuTaskQueue
) -> tuple[Toolkit, dict[str, str], list[str]]:
    """Return `helper` with the vision models loaded at startup, ignoring `lineup` and `pinned`."""
    embedder, names, notices = _load_vision_models()
    detector: Any = _VisionModelProxy("detector", task_queue)
    segmenter: Any = _VisionModelProxy("segmenter", task_queue)
    return _ZeroGpuToolkit(helper, detector, segmenter, embedder, task_queue), names, notices


def load_models(specs: Sequence[str]) -> None:
    """Load the default models and the local ones among `specs`, before the app starts."""
    # The CUDA emulation works in this thread only, and transformers loads weights in several.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    for spec in (devices.SMALL_TARGET, devices.SMALL_HELPER, *specs):
        if parse_spec(spec).provider.is_local:
            _pin_model((model := _get_shared_model(spec)).info.key, model)
    with suppress(ModelUnavailableError):  # An audit then reports its fallback.
        _pin_model((model := _get_shared_model(devices.get_default_helper())).info.key, model)
    _load_vision_models()


def _get_shared_model(spec: str) -> ChatModel:
    """The options are the same for every role, so that one copy serves them all."""
    return factory.create_model(spec, dtype="auto", tiling="off")


@cache
def _load_vision_models() -> tuple[Any, dict[str, str], list[str]]:
    helper = _get_shared_model(devices.SMALL_HELPER)
    toolkit, names, notices = vision_factory.create_toolkit(Lineup(), helper, {})
    for role in _VISION_ROLES:
        _pin_model(role, getattr(toolkit, role))
    # Outside a step, embedding calls are many and small, so a second copy runs them on the CPU.
    cpu_lineup = Lineup(device="cpu").changed(**names)
    embedder: Any = vision_factory.create_toolkit(cpu_lineup, helper, {})[0].embedder
    embedder.is_pinned = True
    return embedder, names, notices


def _pin_model(key: str, model: Any) -> None:
    model.is_pinned = True
    model.load()
    _models[key] = model
