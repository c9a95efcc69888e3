"""One lab directory: a random split, the checkpoints trained on its members, and their audits."""

import json
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..audit.audit import Audit
from ..errors import InputError
from ..imaging.duplicates import find_near_duplicates
from ..ingest.coco import read_coco_objects
from ..ingest.manifests import apply_manifest, read_manifest
from ..ingest.pipeline import IngestedPhoto, read_photos
from ..models.devices import SMALL_HELPER
from ..models.local.checkpoint import find_checkpoint
from ..models.local.model import LocalModel
from ..models.specs import parse_spec
from ..protocols import ProgressCallback
from ..signals.registry import check_signals_installed, get_signal_registry
from ..types.generation import Progress
from ..types.photo import Photo, View
from ..utils.files import write_atomically
from ..utils.hashing import derive_seed
from . import training
from .baselines import BaselineConfig, run_baselines
from .summary import CheckpointResult, build_summary, select_text_signals

_MIN_PHOTOS = 4


@dataclass(frozen=True)
class Split:
    seed: int
    photos: list[Photo]


def load_captioned_photos(source: Path, captions: Path | None) -> tuple[list[Photo], list[str]]:
    """Return the usable photos of `source` with the manifest `captions` applied, and warnings."""
    rows = read_manifest(captions) if captions else []
    photos: dict[str, Photo] = {}
    problems = []
    for item in read_photos([source], "suspect"):
        if isinstance(item, IngestedPhoto):
            photos.setdefault(item.photo.id, item.photo)
        else:
            problems.append(item.reason)
    if rows:
        applied = apply_manifest(rows, list(photos.values()))
        photos |= {photo.id: photo for photo in applied.photos}
        problems += applied.problems
    usable = [photo for photo in photos.values() if photo.captions]
    if len(usable) < len(photos):
        problems.append(f"Left out for having no caption: {len(photos) - len(usable)} photos.")
    # A near-duplicate of a member is not a valid control.
    if duplicate_ids := {i for ids in find_near_duplicates(usable) for i in sorted(ids)[1:]}:
        problems.append(f"Left out as near-duplicates of others: {len(duplicate_ids)} photos.")
    return [photo for photo in usable if photo.id not in duplicate_ids], problems


def sample_split(photos: Sequence[Photo], count: int | None, seed: int) -> list[Photo]:
    """Sample `count` of `photos` by `seed`. Half become member suspects, and the rest controls."""
    size = len(photos) if count is None else count
    if not _MIN_PHOTOS <= size <= len(photos):
        raise InputError(
            f"The lab needs {max(_MIN_PHOTOS, count or 0)} different captioned photos, and has "
            f"{min(len(photos), size)}. Add photos or captions, or change --photos."
        )
    rng = random.Random(derive_seed(seed, "split"))
    sample = rng.sample(sorted(photos, key=lambda photo: photo.id), size)
    members = [replace(p, label=True, group="suspect", shoot="") for p in sample[: size // 2]]
    controls = [replace(p, label=False, group="control", shoot="") for p in sample[size // 2 :]]
    return members + controls


class Experiment:
    """Resumable training and auditing. Regimes in one `directory` share all but checkpoints.

    `signals` defaults to all installed ones. Without the probes, the paper preset is not run.
    """

    def __init__(
        self,
        directory: Path,
        regime: training.TrainingRegime = training.TRAINING_REGIMES["captions"],
        instances: Path | None = None,
        on_progress: ProgressCallback = lambda _: None,
        signals: Sequence[str] = (),
    ) -> None:
        self._directory = directory.expanduser().absolute()
        self._regime, self._instances, self._on_progress = regime, instances, on_progress
        self._model_directory = self._directory / "models" / regime.directory_name
        self._signals = tuple(signals or get_signal_registry())
        check_signals_installed(self._signals)
        if not select_text_signals(self._signals):
            raise InputError("--signals needs one that reads text alone, such as caption_recall.")
        self._presets = ("default", "paper") if "probes" in self._signals else ("default",)

    def initialize(self, source: Path, split: Split) -> None:
        """Save `split`, or check it against the saved one, and add its photos from `source`."""
        self._split, split_path = split, self._directory / "split.json"
        rows = [{"id": p.id, "label": p.label, "captions": list(p.captions)} for p in split.photos]
        if not split_path.exists():
            with write_atomically(split_path) as path:
                path.write_text(json.dumps({"seed": split.seed, "photos": rows}))
        saved = json.loads(split_path.read_bytes())
        saved_rows = [{key: row[key] for key in rows[0]} for row in saved["photos"]]
        if (saved["seed"], saved_rows) != (split.seed, rows):
            raise InputError(
                f"{self._directory} holds a lab with other photos, captions, --photos or --seed. "
                "Repeat those to resume it, or choose another --out."
            )
        published = {p.id: p.captions[: self._regime.published_count] for p in split.photos}

        def iter_photos() -> Iterator[IngestedPhoto]:
            pending = {photo.id: photo for photo in split.photos}
            for item in read_photos([source], "suspect"):
                if isinstance(item, IngestedPhoto) and (photo := pending.pop(item.photo.id, None)):
                    yield replace(item, photo=replace(photo, captions=published[photo.id]))

        for preset in self._presets:
            with self._open_audit(preset) as audit:
                audit.change_settings(preset=preset, seed=split.seed)
                if len(audit.photos.ids()) < len(split.photos):
                    audit.add_intakes(iter_photos())
        with self._open_audit("default") as audit:
            audit.change_settings(signals=self._signals)
            audit.footing.declare(captions_alike=True)  # The split is randomized.
            for photo_id, captions in published.items():
                audit.photos.change(photo_id, captions=captions)

    def run(self, epochs: Collection[int], baselines: BaselineConfig) -> dict[str, Any]:
        """Train, audit after 0 and `epochs` with `baselines`, and write and return scores.json."""
        self._train_model(epochs)
        for preset in self._presets:
            self._prepare_audit(preset)
        results = {n: self._audit_checkpoint(n, baselines) for n in sorted({0, *epochs})}
        summary = build_summary(results, self._split.photos, self._regime, self._split.seed)
        for directory in (self._directory, self._model_directory):
            (directory / "scores.json").write_text(json.dumps(summary))
        return summary

    def _open_audit(self, preset: str) -> Audit:
        return Audit(self._directory / "audits" / preset)

    def _create_model(self, name: str, tower: str) -> LocalModel:
        features = self._directory / "features" / tower
        return LocalModel(name, dtype="support", tiling="off", feature_directory=features)

    @cached_property
    def _helper(self) -> LocalModel:
        # The small helper on any hardware, so that results from two machines are comparable.
        return self._create_model(parse_spec(SMALL_HELPER).name, "helper")

    def _train_model(self, epochs: Collection[int]) -> None:
        with self._open_audit("default") as audit:
            training.train_checkpoints(
                self._model_directory,
                self._directory / "features" / "target",
                self._build_examples(audit),
                lambda photo_id: audit.photos.shown(View(photo_id)),
                epochs,
                self._split.seed,
                self._on_progress,
                self._regime.trains_vision,
            )

    def _build_examples(self, audit: Audit) -> list[training.TrainingExample]:
        photos, members = [photo for photo in self._split.photos if photo.label], []
        annotations = read_coco_objects(self._instances, photos)[0] if self._instances else []
        for photo in photos:
            objects = [item for item in annotations if item.photo_id == photo.id]
            image = audit.photos.picture(photo.id)
            selected = training.select_annotated_objects(image, objects, photo.captions)
            members.append(training.MemberPhoto(photo, selected))
        if not (examples := self._regime.build_examples(members, self._split.seed)):
            raise InputError(
                f"The {self._regime.name} recipe finds nothing to train on. Check that the "
                "captions and --instances belong to these photos."
            )
        # Saved with the checkpoints, so that they are never reused for other annotations.
        path = self._model_directory / "turns.json"
        text = json.dumps([(e.photo_id, e.prompt, e.reply) for e in examples])
        if path.exists() and any(path.parent.glob("after-*")) and path.read_text() != text:
            raise InputError(
                f"{path.parent} was trained with other --instances. Repeat those to resume it, "
                "or choose another --out."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return examples

    def _prepare_audit(self, preset: str) -> None:
        with self._open_audit(preset) as audit:
            if preset != "default":
                with self._open_audit("default") as default_audit:
                    audit.adopt_objects(default_audit)
            audit.use(helper=self._helper)
            audit.prepare(on_progress=self._on_progress)

    def _query_checkpoint(self, preset: str, epoch: int) -> None:
        def on_progress(progress: Progress) -> None:
            stage = f"{progress.stage} ({preset} preset, pass {epoch})"
            self._on_progress(replace(progress, stage=stage))

        # The reference is the helper, never the base model, which a real auditor does not have.
        with self._open_audit(preset) as audit:
            reference = self._helper if preset == "default" else "none"
            audit.use(helper=self._helper, reference=reference)
            audit.run(self._create_target(epoch), keep_going=True, on_progress=on_progress)

    def _create_target(self, epoch: int) -> LocalModel:
        name = training.get_checkpoint_name(self._model_directory, epoch)
        # Training and all checkpoints share the features of a frozen vision tower.
        has_own_tower = epoch and self._regime.trains_vision
        tower = find_checkpoint(name).revision if has_own_tower else "target"
        return self._create_model(name, tower)

    def _audit_checkpoint(self, epoch: int, baselines: BaselineConfig) -> CheckpointResult:
        for preset in self._presets:
            self._query_checkpoint(preset, epoch)
        target = self._create_target(epoch)
        paper = None
        if "paper" in self._presets:
            with self._open_audit("paper") as audit:
                paper = audit.case(target)
        with self._open_audit("default") as audit:
            audit.use(target)
            return CheckpointResult(
                default=replace(audit.case(target), target_count=1),  # A separate experiment.
                records=list(audit.records(target)),
                paper=paper,
                baselines=run_baselines(audit, baselines, self._on_progress),
            )
