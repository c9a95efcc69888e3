"""Detect the objects and build the probes of each photo, preserving the user's edits."""

import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched, islice, takewhile
from typing import Any, NamedTuple

from PIL.Image import Image

from ...config import Settings
from ...errors import HelperError, KcmpError, RunStoppedError
from ...imaging.geometry import compute_box_iou, unpack_mask
from ...models.gpu_queue import RemoteToolkit
from ...probes.builder import build_probes
from ...probes.detection import (
    DESCRIPTIONS_PER_BATCH,
    analyze_scene,
    describe_scenes,
    embed_scenes,
    find_objects,
    label_mask,
)
from ...probes.editing import ProbeRewriter, UserOptions
from ...probes.helpers.base import SceneDescription
from ...probes.names import normalize_object_names
from ...protocols import Toolkit
from ...storage.metadata import FALLBACK_NOTICES, IS_IMPORTED, LINEUP, PINNED_MODELS
from ...storage.preparation_state import Depth, PreparationState, ProbeBuildKey
from ...storage.store import Store
from ...types.photo import PhotoObject, Scene
from ...types.probe import Probe
from .jobs import Job
from .model_roles import ModelRoles, run_in_gpu_call

SAME_OBJECT_IOU = 0.5  # From this IoU on, two boxes are taken for one object.
MIN_FAILURES_BEFORE_ABORT = 8
_PHOTOS_PER_BATCH = 24  # ZeroGPU limits a visitor's GPU calls a day, however short they are.


class _Step(NamedTuple):
    """A computation with the models, which takes `tools`, and the function that stores it."""

    compute: partial[Any]
    save: Callable[[Any], None]


class PhotoPreparer:
    """Prepares photos with `toolkit`. Without `with_probes` it stops after object detection."""

    def __init__(
        self, store: Store, models: ModelRoles, toolkit: Toolkit, with_probes: bool
    ) -> None:
        self._store, self._toolkit, self._with_probes = store, toolkit, with_probes
        self._open_toolkit = partial(models.cache_helper_replies, toolkit)
        self._config = store.preparation_config
        self._depth: Depth = self._config.depth if with_probes else "objects"
        self._descriptions: dict[str, SceneDescription] = {}  # By photo id.

    def prepare_photos(self, photo_ids: Sequence[str], job: Job) -> dict[str, str]:
        """Prepare `photo_ids`, reporting progress to `job`. Return the errors by photo id."""
        stage = "Preparing probes" if self._with_probes else "Finding objects"
        if self._depth != "objects":
            stage = "Looking at the photos"
        # While some photos wait for a remote helper, others use the local models.
        is_remote = self._toolkit.helper.info.is_remote and self._depth != "checks"
        thread_count = self._store.get_field(LINEUP).concurrency if is_remote else 1
        failed_before = set(self._store.index.list_photo_ids(state="failed"))
        errors: dict[str, str] = {}
        done = failure_count = 0

        def should_continue(_: object) -> bool:
            is_failing = failure_count >= MIN_FAILURES_BEFORE_ABORT and failure_count > done / 2
            return not (job.is_cancelled or is_failing)

        job.report_progress(stage, done, len(photo_ids))
        is_batched = self._depth == "checks" or isinstance(self._toolkit, RemoteToolkit)
        batches = batched(photo_ids, _PHOTOS_PER_BATCH if is_batched and not is_remote else 1)
        queue = takewhile(should_continue, batches)
        if self._toolkit.helper.info.open_weights and not (is_batched or is_remote):
            queue = takewhile(should_continue, self._prefetch_descriptions(queue, photo_ids))
        for outcomes in _map_unordered(self._try_prepare, queue, thread_count):
            done += len(outcomes)
            errors |= {photo_id: error for photo_id, error in outcomes.items() if error}
            failure_count = len(errors.keys() - failed_before)
            job.report_progress(stage, done, len(photo_ids))
        if done < len(photo_ids):
            job.raise_if_cancelled()
            raise RunStoppedError(
                f"Stopped early: {len(errors)} of {done} photos could not be prepared. "
                f"{next(iter(errors.values()))}"
            )
        return errors

    def _prefetch_descriptions(
        self, queue: Iterator[tuple[str, ...]], photo_ids: Sequence[str]
    ) -> Iterator[tuple[str, ...]]:
        """Yield `queue`, which holds `photo_ids` singly, and describe them ahead in batches."""
        for index, item in enumerate(queue):
            if index % DESCRIPTIONS_PER_BATCH == 0:
                with suppress(KcmpError):  # The photo that caused it raises it again by itself.
                    batch = photo_ids[index : index + DESCRIPTIONS_PER_BATCH]
                    images = {i: self._store.load_image(i) for i in batch if self._needs_scene(i)}
                    self._descriptions = describe_scenes(images, self._toolkit) if images else {}
            yield item

    def _needs_scene(self, photo_id: str) -> bool:
        state = self._store.get_preparation(photo_id)
        return state.get_current_scene(self._config, self._depth) is None

    def _try_prepare(self, photo_ids: Sequence[str]) -> dict[str, str]:
        """Prepare `photo_ids` together, or else one at a time. Return each one's error, or ""."""
        try:
            try:
                self._prepare_batch(photo_ids)
            except HelperError as error:
                if len(photo_ids) > 1:
                    return self._prepare_separately(photo_ids)
                self._store.update_preparation(photo_ids[0], partial(replace, error=str(error)))
                return {photo_ids[0]: str(error)}
        except KcmpError:
            if all(map(self._store.find_photo, photo_ids)):  # Otherwise one was removed meanwhile.
                raise
            if len(photo_ids) > 1:
                return self._prepare_separately(photo_ids)
        return dict.fromkeys(photo_ids, "")

    def _prepare_separately(self, photo_ids: Sequence[str]) -> dict[str, str]:
        return {photo_id: self._try_prepare([photo_id])[photo_id] for photo_id in photo_ids}

    def _prepare_batch(self, photo_ids: Sequence[str]) -> None:
        images = {photo_id: self._store.load_image(photo_id) for photo_id in photo_ids}
        self._run_steps(self._plan_scenes(images))
        if self._depth != "objects":
            return
        for photo_id, image in images.items():
            for item in self._store.get_preparation(photo_id).objects:
                if not item.name:
                    self._label_object(item, image)
        if self._with_probes:
            self._run_steps([self._plan_probes(*item) for item in images.items()])

    def _run_steps(self, planned: Sequence[_Step | None]) -> None:
        steps = list(filter(None, planned))
        with self._open_toolkit() as toolkit:
            results: Iterator[Any] = (step.compute(tools=toolkit) for step in steps)
            if isinstance(toolkit, RemoteToolkit):
                results = toolkit.iter_task_results([step.compute for step in steps])
            for step, result in zip(steps, results, strict=True):
                step.save(result)

    def _plan_scenes(self, images: Mapping[str, Image]) -> list[_Step]:
        def save_scenes(scenes: Sequence[Scene]) -> None:
            for scene in scenes:
                self._save_detections(scene, ())

        pending = {i: image for i, image in images.items() if self._needs_scene(i)}
        if self._depth == "checks":
            return [_Step(partial(embed_scenes, pending), save_scenes)] if pending else []
        return [self._plan_detection(*item) for item in pending.items()]

    def _plan_detection(self, photo_id: str, image: Image) -> _Step:
        description, settings = self._descriptions.get(photo_id), self._config.settings
        if self._depth == "scene":
            analyze = partial(analyze_scene, photo_id, image, description=description)
            return _Step(analyze, partial(self._save_detections, detected=()))
        find = partial(find_objects, photo_id, image, settings=settings, description=description)
        return _Step(find, lambda result: self._save_detections(*result))

    def _save_detections(self, scene: Scene, detected: Sequence[PhotoObject]) -> None:
        def merge_detections(state: PreparationState) -> PreparationState:
            if not state.is_user_locked:
                drawn = [item for item in state.objects if item.source == "user"]
                new = (item for item in detected if not _has_overlap(item, drawn))
                state = replace(state, objects=(*drawn, *new))
            key = self._config.detection_hash
            return replace(state, scene=scene, detection_hash=key, depth=self._depth, error="")

        self._store.update_preparation(scene.photo_id, merge_detections)

    def _label_object(self, item: PhotoObject, image: Image) -> None:
        photo_id, mask = item.photo_id, unpack_mask(item.mask)
        with self._open_toolkit() as toolkit:
            if not (name := run_in_gpu_call(label_mask, photo_id, image, mask, toolkit)):
                raise HelperError("The helper could not name an object that you marked. Name it.")
        labeled = [replace(item, name=name)]
        self._store.update_preparation(
            photo_id, lambda state: state.with_objects([], labeled if item in state.objects else [])
        )

    def _plan_probes(self, photo_id: str, image: Image) -> _Step | None:
        state = self._store.get_preparation(photo_id)
        objects = [item for item in state.objects if item.name]
        builds = replace(state, objects=tuple(objects)).get_pending_builds(self._config)
        if not (builds and (scene := state.scene)):
            return None
        edits = [
            (probe, _get_valid_options(state, probe, builds[probe.object_id]))
            for probe in state.get_user_modified_probes()
            if probe.edited and probe.object_id in builds
        ]

        def save_probes(probes: list[Probe]) -> None:
            self._store.update_preparation(photo_id, partial(self._merge_probes, builds, probes))

        context = image, scene, normalize_object_names(objects), self._config.settings
        return _Step(partial(_build_edited_probes, *context, list(builds), edits), save_probes)

    def _merge_probes(
        self, builds: Mapping[str, ProbeBuildKey], new_probes: list[Probe], state: PreparationState
    ) -> PreparationState:
        expected = state.compute_build_keys(self._config)
        # An object that was edited while its probes were being built stays outdated.
        builds = {key: build for key, build in builds.items() if expected.get(key) == build}
        previous = {probe.id: probe for probe in (*state.orphaned_probes, *state.probes)}
        probes = {probe.id: probe for probe in state.probes if probe.object_id not in builds}
        for probe in new_probes:
            if probe.object_id in builds:
                probes[probe.id] = _copy_review(probe, previous.get(probe.id, probe))
        modified, options = state.get_user_modified_probes(), dict(state.user_options)
        for probe in modified:
            if probe.object_id in builds:
                options[probe.id] = _get_valid_options(state, probe, builds[probe.object_id])
        return replace(
            state,
            probes=tuple(probes.values()),
            orphaned_probes=tuple(probe for probe in modified if probe.id not in probes),
            user_options=options,
            builds={**state.builds, **builds},
            error="",
        )


def copy_objects(source: Store, store: Store) -> None:
    """Copy scenes and objects from `source` to the photos of `store` that have no state."""

    def copy_state(photo_id: str, state: PreparationState) -> PreparationState:
        if state != PreparationState():
            return state
        other = source.get_preparation(photo_id)
        detection = other.scene, other.detection_hash, other.objects, other.is_user_locked
        return PreparationState(*detection, depth=other.depth)

    with store.db.transaction():
        if not store.get_field(PINNED_MODELS):
            store.save_field(PINNED_MODELS, source.get_field(PINNED_MODELS))
            store.save_field(FALLBACK_NOTICES, source.get_field(FALLBACK_NOTICES))
            store.save_field(IS_IMPORTED, source.get_field(IS_IMPORTED))
        for photo_id in store.list_grouped_ids():
            store.update_preparation(photo_id, partial(copy_state, photo_id))


def _has_overlap(item: PhotoObject, others: Sequence[PhotoObject]) -> bool:
    return any(compute_box_iou(item.box, other.box) >= SAME_OBJECT_IOU for other in others)


def _build_edited_probes(
    image: Image,
    scene: Scene,
    objects: Sequence[PhotoObject],
    settings: Settings,
    object_ids: Sequence[str],
    edits: Sequence[tuple[Probe, UserOptions]],
    tools: Toolkit,
) -> list[Probe]:
    context = image, scene, objects, tools, settings
    probes = {probe.id: probe for probe in build_probes(*context, only=object_ids)}
    for old, options in edits:
        if old.id in probes:
            rewriter = ProbeRewriter(probes[old.id], *context)
            probes[old.id] = rewriter.reapply_user_options(old, options)
    return list(probes.values())


def _get_valid_options(state: PreparationState, probe: Probe, build: ProbeBuildKey) -> UserOptions:
    """Renaming an object supersedes the answer that the user entered in its shape probe."""
    options = state.get_user_options(probe)
    is_renamed = state.builds[probe.object_id].name != build.name
    return replace(options, answer="") if is_renamed and probe.kind == "shape" else options


def _copy_review(probe: Probe, previous: Probe) -> Probe:
    is_unchanged = (probe.view, probe.options) == (previous.view, previous.options)
    return replace(probe, decision=previous.decision, reviewed=previous.reviewed and is_unchanged)


def _map_unordered[T, R](
    function: Callable[[T], R], items: Iterator[T], thread_count: int
) -> Iterator[R]:
    """Like `map`, in any order. After an error no call starts, and running calls finish."""
    if thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        running: set[Future[R]] = set()
        while True:
            for item in islice(items, thread_count - len(running)):
                running.add(pool.submit(contextvars.copy_context().run, function, item))
            if not running:
                return
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in finished)
