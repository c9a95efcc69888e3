"""The scene, objects, probes and edit history of one photo, with hash-based invalidation.

Each result stores a hash of its inputs and is current only while that hash matches. A change thus
invalidates exactly the results that depend on it, and reverting the change restores them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

from ..config import Settings
from ..probes import notes
from ..probes.conflicts import update_conflicts
from ..probes.editing import UserOptions
from ..probes.names import normalize_object_names
from ..signals.registry import filter_signals_by_requirement
from ..types.photo import Mask, PhotoObject, Scene
from ..types.probe import Probe
from ..types.status import PhotoState
from ..utils.hashing import hash_json

# Cumulative levels: the embedding, the description and detections, objects for probes.
Depth = Literal["checks", "scene", "objects"]
_DEPTHS: tuple[Depth, ...] = get_args(Depth)
Point = tuple[int, int, bool]  # x, y, and whether it lies on the object.
type StateUpdate = Callable[[PreparationState], PreparationState]

WHOLE_PHOTO = ""  # The object id of a whole-image color probe.
MAX_UNDO_STEPS = 100


@dataclass(frozen=True, slots=True)
class PreparationConfig:
    """The settings and models that determine how every photo is prepared."""

    settings: Settings
    models: Mapping[str, str]  # By role.

    @property
    def depth(self) -> Depth:
        signals = self.settings.signals
        if filter_signals_by_requirement("probes", signals):
            return "objects"
        return "scene" if filter_signals_by_requirement("scene", signals) else "checks"

    @property
    def detection_hash(self) -> str:
        return hash_json(dict(self.models))

    @property
    def probe_hash(self) -> str:
        settings = self.settings
        scored = settings.calibrate or settings.refine  # Otherwise the judge is never queried.
        inputs = settings.seed, settings.confounders, settings.color_scope, settings.refine, scored
        return hash_json(self.detection_hash, inputs)


@dataclass(frozen=True, slots=True)
class ProbeBuildKey:
    input_hash: str
    name: str = ""  # Of the object at build time, to distinguish a rename from an edited answer.


@dataclass(frozen=True, slots=True)
class MaskEdit:
    before: tuple[PhotoObject, ...]
    after: tuple[PhotoObject, ...]
    stroke: Mask | None = None  # The pixels that were brushed or erased.
    points: tuple[Point, ...] = ()  # Clicks. A second occurrence of a point cancels the first.


@dataclass(frozen=True, slots=True)
class PreparationState:
    scene: Scene | None = None
    detection_hash: str = ""
    objects: tuple[PhotoObject, ...] = ()
    is_user_locked: bool = False  # The user has edited the objects, so detection adds none.
    import_hash: str = ""  # Of the objects last imported from a COCO file.
    probes: tuple[Probe, ...] = ()  # Includes stale probes, which preserve the user's edits.
    builds: Mapping[str, ProbeBuildKey] = field(default_factory=dict)  # By object id.
    error: str = ""  # Of the last attempt to prepare the photo.
    undo: tuple[MaskEdit, ...] = ()
    redo: tuple[MaskEdit, ...] = ()
    depth: Depth = "objects"  # Of the scene.
    user_options: Mapping[str, UserOptions] = field(default_factory=dict)  # By probe id.
    # User-modified probes that their object no longer yields. Another mask can restore them.
    orphaned_probes: tuple[Probe, ...] = ()
    object_order: tuple[str, ...] = ()  # As of the last edit. See `list_object_ids`.

    def get_current_scene(
        self, config: PreparationConfig, depth: Depth = "objects"
    ) -> Scene | None:
        """Return the scene if it was prepared with `config` to at least `depth`."""
        deep_enough = _DEPTHS.index(self.depth) >= _DEPTHS.index(depth)
        return self.scene if deep_enough and self.detection_hash == config.detection_hash else None

    def get_scored_scene(self, config: PreparationConfig) -> Scene | None:
        """Return the scene without what `config` prepares for no other photo."""
        scene = self.get_current_scene(config, "checks")
        if scene and config.depth == "checks":
            return replace(scene, description="", detections=())
        return scene

    def compute_build_keys(self, config: PreparationConfig) -> dict[str, ProbeBuildKey]:
        """Return the build key that `config` requires, by object id."""
        probe_hash, keys = config.probe_hash, {}
        for item in self.objects:
            input_hash = hash_json(probe_hash, item.name, item.box, item.mask.counts)
            keys[item.id] = ProbeBuildKey(input_hash, item.name)
        if config.settings.color_scope == "image":
            keys[WHOLE_PHOTO] = ProbeBuildKey(probe_hash)
        return keys

    def get_pending_builds(self, config: PreparationConfig) -> dict[str, ProbeBuildKey]:
        """Return the build keys of the objects whose probes are missing or stale under `config`."""
        keys = self.compute_build_keys(config).items()
        return {object_id: key for object_id, key in keys if self.builds.get(object_id) != key}

    def get_current_probes(self, config: PreparationConfig) -> list[Probe]:
        """Return the probes that are not stale under `config`."""
        keys = self.compute_build_keys(config).items()
        built_ids = {object_id for object_id, key in keys if self.builds.get(object_id) == key}
        return [probe for probe in self.probes if probe.object_id in built_ids]

    def get_user_modified_probes(self) -> list[Probe]:
        """Return the probes with a user's edit or decision, including stale and orphaned ones."""
        return [p for p in (*self.orphaned_probes, *self.probes) if p.edited or p.decision]

    def get_user_options(self, probe: Probe) -> UserOptions:
        """Return the options of `probe` that the user entered."""
        return self.user_options.get(probe.id, UserOptions())

    def has_objects(self, config: PreparationConfig) -> bool:
        """Return whether detection is current under `config` and every object has a name."""
        return bool(self.get_current_scene(config)) and all(item.name for item in self.objects)

    def is_prepared(self, config: PreparationConfig) -> bool:
        """Return whether every result that `config` requires is current."""
        if config.settings.is_scan:
            return True
        is_built = config.depth != "objects" or not self.get_pending_builds(config)
        return is_built and self.get_current_scene(config, config.depth) is not None

    def get_photo_state(self, config: PreparationConfig) -> PhotoState:
        """Return the state that the photo list shows under `config`."""
        if self.is_prepared(config):
            has_kept_probe = any(probe.kept for probe in self.get_current_probes(config))
            return "ready" if has_kept_probe or config.depth != "objects" else "empty"
        if self.error:
            return "failed"
        return "stale" if self.scene else "new"

    def get_note(self, config: PreparationConfig) -> str:
        """Return why the photo has no probe or no color probe under `config`, or ""."""
        state, note = self.get_photo_state(config), self.scene.note if self.scene else ""
        if state == "failed":
            return self.error
        note = note if note == notes.MONOCHROME_NOTE else ""
        if state != "empty":
            return note
        if not self.objects:
            was_deleted = any(edit.before for edit in self.undo)
            return notes.DELETED_OBJECTS_NOTE if was_deleted else notes.NO_OBJECT_NOTE
        dropped = notes.explain_dropped_probes(self.objects, self.get_current_probes(config))
        return f"{note} {dropped}".strip()

    def with_updated_conflicts(
        self, previous: "PreparationState", config: PreparationConfig
    ) -> Self:
        """Recheck the probes under `config` if they or the objects differ from `previous`.

        Any other update, such as a review, must not change which questions a saved audit asks.
        """
        before, after = (
            (state.objects, state.builds, [probe.options for probe in state.probes])
            for state in (previous, self)
        )
        if before == after or not (self.scene and config.settings.refine):
            return self
        edited = (item for edit in self.undo for item in edit.before if item.source != "user")
        objects, edited_objects = map(normalize_object_names, (self.objects, edited))
        probes = self.get_current_probes(config)
        return self.with_probes(update_conflicts(probes, self.scene, objects, edited_objects))

    def with_probes(self, probes: Iterable[Probe]) -> Self:
        """Return a copy with `probes` added, replacing those of the same id."""
        return replace(self, probes=tuple({p.id: p for p in (*self.probes, *probes)}.values()))

    def list_object_ids(self) -> list[str]:
        """Return the ids of the current and the deleted objects, in the order of their creation."""
        return list(dict.fromkeys((*self.object_order, *(item.id for item in self.objects))))

    def with_objects(self, removed: Iterable[PhotoObject], added: Iterable[PhotoObject]) -> Self:
        """Return a copy without `removed` and with `added`. A known id keeps its position."""
        added_by_id, removed_ids = {item.id: item for item in added}, {item.id for item in removed}
        by_id = {item.id: item for item in self.objects if item.id not in removed_ids} | added_by_id
        order = tuple(dict.fromkeys((*self.list_object_ids(), *added_by_id)))
        objects = tuple(by_id[object_id] for object_id in order if object_id in by_id)
        return replace(self, objects=objects, object_order=order)

    def apply_edit(self, edit: MaskEdit) -> Self:
        """Return a copy with `edit` applied and pushed on the undo stack."""
        is_locked = self.is_user_locked or (self.scene is not None and self.depth == "objects")
        state, undo = self.with_objects(edit.before, edit.after), (*self.undo, edit)
        return replace(state, is_user_locked=is_locked, undo=undo[-MAX_UNDO_STEPS:], redo=())

    def undo_edit(self) -> Self:
        edit = self.undo[-1]
        restored = self.with_objects(edit.after, edit.before)
        return replace(restored, undo=self.undo[:-1], redo=(*self.redo, edit))

    def redo_edit(self) -> Self:
        return replace(self.apply_edit(self.redo[-1]), redo=self.redo[:-1])
