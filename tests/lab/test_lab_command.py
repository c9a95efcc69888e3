import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from kcmp_core import Audit
from kcmp_core.cli.main import main
from kcmp_core.ingest.examples import write_example_photos
from kcmp_core.lab import experiment, training
from kcmp_core.models.local.model import LocalModel
from kcmp_core.protocols import compute_log_likelihoods
from kcmp_core.types.generation import LazyImage, Request
from kcmp_core.types.photo import Photo
from tests.fakes import make_fake_toolkit, make_image, write_photos
from tests.models.local.tiny_models import write_tiny_model

MEMBERS = [Photo(str(n), "", "", 9, 9, captions=(f"photo {n}", "blocks")) for n in range(3)]
EXAMPLES = training.TRAINING_REGIMES["captions"].build_examples(
    [training.MemberPhoto(photo) for photo in MEMBERS], 0
)


def get_image(photo_id):
    return LazyImage(photo_id, lambda: make_image(int(photo_id)))


def test_train_checkpoints_resumed_run_is_exact_and_freezes_vision_tower(tmp_path, monkeypatch):
    base = write_tiny_model("llava", tmp_path / "base")
    monkeypatch.setattr(training, "BASE_MODEL", str(base))

    def train_model(name, on_progress=lambda progress: None):
        training.train_checkpoints(
            tmp_path / name, tmp_path / "features", EXAMPLES, get_image, [3], 0, on_progress
        )
        return training.get_checkpoint_name(tmp_path / name, 3)

    def interrupt_last_epoch(progress):
        if progress.stage.endswith("3"):
            raise KeyboardInterrupt

    uninterrupted, stages = train_model("whole"), []
    with pytest.raises(KeyboardInterrupt):
        train_model("resumed", interrupt_last_epoch)
    resumed = train_model("resumed", lambda progress: stages.append(progress.stage))
    assert set(stages) == {"Training, pass 3"}
    assert LocalModel(resumed).info.model_id == LocalModel(uninterrupted).info.model_id

    before, after = (
        load_file(f"{directory}/model.safetensors") for directory in (base, uninterrupted)
    )
    changed = [name for name in before if not torch.equal(before[name].bfloat16(), after[name])]
    assert changed
    assert all("language_model" in name and ".layers." in name for name in changed)
    training_items = [
        (Request(example.prompt, get_image(example.photo_id)), [example.reply])
        for example in EXAMPLES
    ]
    untrained, trained = (
        sum(x for [x] in compute_log_likelihoods(LocalModel(m), training_items))
        for m in (base, uninterrupted)
    )
    assert trained > untrained + 1


def test_train_checkpoints_trains_vision_changes_tower_but_not_embeddings(tmp_path, monkeypatch):
    base = write_tiny_model("llava", tmp_path / "base")
    monkeypatch.setattr(training, "BASE_MODEL", str(base))
    arguments = tmp_path / "models", tmp_path / "features", EXAMPLES, get_image, [2], 0
    training.train_checkpoints(*arguments, lambda progress: None, trains_vision=True)
    before, after = (
        load_file(directory / "model.safetensors")
        for directory in (base, tmp_path / "models" / "after-2")
    )
    changed = [name for name in before if not torch.equal(before[name].bfloat16(), after[name])]
    for part in ("vision_tower", "multi_modal_projector", "language_model"):
        assert any(part in name for name in changed)
    assert not any("embed_tokens" in name or "lm_head" in name for name in changed)


def run_cli(arguments, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code, capsys.readouterr()


@pytest.mark.models
def test_lab_command_real_model_is_audited_before_and_after_training(tmp_path, capsys):
    write_example_photos(tmp_path / "photos")
    command = ["lab", tmp_path / "photos", "--out", tmp_path / "lab", "--photos", 4, "--passes", 1]
    command += ["--signals", "caption_recall,caption_likelihood"]
    code, output = run_cli([*command, "--json"], capsys)
    summary = json.loads(output.out)
    assert code == 0
    assert list(summary["auc"]) == ["0", "1"]
    assert {"default", "default_open_weights"} <= summary["auc"]["1"].keys()
    assert "paper" not in summary["auc"]["1"]
    assert "500M" in summary["reference"]
    members = [photo["member"] for photo in summary["photos"]]
    before, after = ([p["scores"][epoch]["default"] for p in summary["photos"]] for epoch in "01")
    assert summary["auc"]["1"]["default"] == pytest.approx(roc_auc_score(members, after))
    assert before != after

    code, again = run_cli(command, capsys)
    assert code == 0
    assert "default_open_weights" in again.out
    assert "Asking" not in again.err


def test_lab_command_all_signals_runs_both_presets(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training, "BASE_MODEL", str(write_tiny_model("llava", tmp_path / "base")))
    toolkit = make_fake_toolkit()
    monkeypatch.setattr(experiment, "Audit", partial(Audit, toolkit=toolkit))
    monkeypatch.setattr(experiment.Experiment, "_helper", toolkit.helper)
    write_photos(tmp_path / "photos", 4, captions=True)
    command = ["lab", tmp_path / "photos", "--out", tmp_path / "lab", "--passes", 1, "--json"]
    code, output = run_cli([*command, "--train-vision"], capsys)
    assert code == 0, output.err
    summary = json.loads(output.out)
    assert {"paper", "probes", "default_without_captions"} <= summary["auc"]["1"].keys()
    assert summary["queries"]["paper"] > 0
    # A trained tower must not read the cached features of any other weights.
    revision = LocalModel(tmp_path / "lab/models/captions-vision/after-1").info.revision
    assert any((tmp_path / "lab/features" / revision).iterdir())


@pytest.mark.parametrize("passes", ["one", "-1", "", "1.5"])
def test_lab_command_invalid_passes_fails_before_writing(tmp_path, capsys, passes):
    code, output = run_cli(
        ["lab", tmp_path, "--out", tmp_path / "lab", f"--passes={passes}"], capsys
    )
    assert code == 1
    assert "--passes cannot be" in output.err
    assert not (tmp_path / "lab").exists()
