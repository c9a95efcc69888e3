"""Run a job's GPU tasks inside requests from the visitor's page, which identify the GPU quota."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from ..errors import RunStoppedError
from ..protocols import Toolkit
from .cancellation import POLL_INTERVAL_SECONDS, get_cancellation_context

TIMEOUT_SECONDS = 60.0  # How long a task waits for a client.
_NOTIFY_INTERVAL_SECONDS = 5.0  # A notified page may have been closed since.


class RemoteToolkit(Toolkit, ABC):
    """A toolkit whose models run in another process, where each call has a fixed cost."""

    @abstractmethod
    def run_in_gpu_call[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run `function` in a single GPU call. It must be picklable and write nothing."""

    @abstractmethod
    def iter_task_results[T](self, tasks: Sequence[partial[T]]) -> Iterator[T]:
        """Yield `task(tools=self)` for each of `tasks`, from as few GPU calls as possible."""


class GpuTaskQueue:
    """One visitor's queue. It holds one pending task at a time."""

    def __init__(self) -> None:
        self._submit_lock, self._lock = threading.Lock(), threading.Lock()
        self._pending: tuple[Callable[[], Any], Future[Any]] | None = None
        self._notify_at = 0.0

    def submit_and_wait[T](self, task: Callable[[], T]) -> T:
        """Block until a client request has run `task`, and return its result."""
        future, context = Future[T](), get_cancellation_context()
        with self._submit_lock:
            context.raise_if_cancelled()
            deadline = time.monotonic() + TIMEOUT_SECONDS
            with self._lock:
                self._pending, self._notify_at = (task, future), 0.0
            while not wait([future], POLL_INTERVAL_SECONDS).done:
                if (context.is_cancelled or time.monotonic() > deadline) and self._pop_pending():
                    context.raise_if_cancelled()
                    raise RunStoppedError(
                        "The shared GPU works for you only while this page is open. Everything so "
                        "far is stored: run again to continue."
                    )
        return future.result()

    def should_notify_client(self) -> bool:
        """Return whether a client should now send a request that calls `run_pending_task`."""
        with self._lock:
            is_due = self._pending is not None and time.monotonic() >= self._notify_at
            if is_due:
                self._notify_at = time.monotonic() + _NOTIFY_INTERVAL_SECONDS
            return is_due

    def run_pending_task(self) -> None:
        """Run the pending task, if there is one, on the calling thread."""
        if pending := self._pop_pending():
            task, future = pending
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

    def _pop_pending(self) -> tuple[Callable[[], Any], Future[Any]] | None:
        with self._lock:
            pending, self._pending = self._pending, None
            return pending
