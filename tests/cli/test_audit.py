import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kcmp_core import Audit, preset_settings
from tests.fakes import FakeChat, FakeHelper, guess_reply, make_fake_toolkit, write_photos

MODELS = ("--target", "openai:big", "--helper", "hf:helper")


@pytest.fixture
def target(audit_options, tmp_path):
    """Photos on the disk, and fakes behind every model's name."""
    write_photos(tmp_path / "photos", 2, 1)
    write_photos(tmp_path / "photos" / "held back", 2, 2)
    target, helper = FakeChat(guess_reply, "big", "models.example"), FakeHelper()
    target.info = replace(target.info, spec="openai:big")
    audit_options["toolkit"] = lambda _, model, __: (make_fake_toolkit(model), {}, [])
    audit_options["opener"] = lambda spec, **_: target if "big" in spec else helper
    return target


def test_audit_estimate_cap_and_resume_keep_earlier_options(kcmp, target):
    start = ("audit", "photos", "--controls", "photos/held back", "--out", "photos/audit", *MODELS)
    planned = json.loads(kcmp(*start, "-N", 2, "--price", "1,2", "--estimate", "--json").out)
    assert (planned["recipients"], target.requests) == (["models.example"], [])
    assert planned["cost"] > 0

    assert "cannot reach a verdict" in kcmp(*start, code=3).err
    assert target.requests == []
    assert "cap of 10" in kcmp(*start, "--max-queries", 10, "--yes", code=3).err
    assert "cap of 10" in kcmp("audit", "--out", "photos/audit", "--yes", code=3).err
    assert json.loads(kcmp("status", "photos/audit", "--json").out)["run"]["state"] == "stopped"
    report = json.loads(kcmp("audit", "--out", "photos/audit", "--no-cap", "-y", "--json").out)
    assert sorted(photo["group"] for photo in report["photos"]) == ["control"] * 2 + ["suspect"] * 2
    assert {sum(probe["kept"] for probe in photo["probes"]) for photo in report["photos"]} == {2}
    assert len({request.key for request in target.requests}) == len(target.requests)
    assert not Audit.open("photos/audit").summary().in_both_groups


def test_audit_nested_group_manifest_reports_only_missing_files(kcmp, target):
    files = ["photo-1-0.png", "held back/photo-2-0.png", "gone.png"]
    Path("photos/list.csv").write_text("file,caption\n" + "".join(f"{f},Of {f}\n" for f in files))
    start = ("audit", "photos", "--controls", "photos/held back", "--out", "audit", *MODELS)
    notes = [line for line in kcmp(*start, "--yes").err.splitlines() if "list.csv" in line]
    assert notes
    assert all("1 of its 3 rows" in note and "gone.png" in note for note in notes)
    captions = {caption for photo in Audit.open("audit").photos.all() for caption in photo.captions}
    assert captions == {f"Of {file}" for file in files[:2]}


def test_audit_estimate_changes_nothing_and_names_outdated_runs(kcmp, target):
    kcmp("audit", "photos", "--out", "audit", *MODELS, "-N", 1, "--yes")
    with Audit.open("audit") as audit:
        revision = audit.revision()
        other = ("-K", 5, "--target", "openai:bigger", "--max-queries", 3, "--auditor", "Me")
        messages = kcmp("audit", "--out", "audit", *other, "--estimate").err
        assert "outdates the finished results of openai:big" in messages
        assert audit.revision() == revision
    messages = kcmp("audit", "--out", "audit", "--concurrency", 4).err
    assert "outdates" not in messages and "already stored, the last from 20" in messages


def test_audit_several_targets_resume_into_one_report(kcmp, target, audit_options):
    models = {}

    def open_model(spec, **_):
        model = models.setdefault(spec, FakeChat(guess_reply, spec, "localhost:1"))
        model.info = replace(model.info, spec=spec)
        return FakeHelper() if spec == "hf:helper" else model

    audit_options["opener"] = open_model
    start = ("audit", "photos", "--out", "audit", "--helper", "hf:helper", "-N", 1)
    start += ("--target", "openai:a", "--target", "openai:b", "--target", "openai:a")
    assert "one for each" in kcmp(*start, "--price", "1,1", code=1).err
    kcmp(*start, "--max-queries", 9, code=3)
    assert "2 targets" in kcmp("audit", "--out", "audit", "--no-cap").out
    assert len(models["openai:a"].requests) == len(models["openai:b"].requests) > 9


def test_audit_same_preset_again_keeps_changed_settings(kcmp, target):
    start = ("audit", "photos", "--out", "audit", *MODELS, "--prepare-only")
    kcmp(*start, "--preset", "paper", "-K", 2, "--seed", 5)
    kcmp(*start, "--preset", "paper")
    assert Audit.open("audit").settings == preset_settings("paper", confounders=2, seed=5)
    kcmp(*start, "--preset", "default")
    assert Audit.open("audit").settings == preset_settings(seed=5)


def test_remove_then_repeated_audit_keeps_photo_out(kcmp, target):
    start = ("audit", "photos", "--out", "audit", *MODELS, "--estimate")
    kcmp(*start)
    assert "no photo other.png" in kcmp("remove", "audit", "photo-1-0.png", "other.png", code=1).err
    kcmp("remove", "audit", "photo-1-0.png")
    assert "Photos: 3 suspect" in kcmp(*start).err


def test_export_import_and_export_masks_round_trip(kcmp, target, tmp_path):
    kcmp("audit", "photos", "--out", "audit", *MODELS, "--prepare-only")
    assert target.requests == []
    kcmp("export", "audit", "--out", "audit.zip")
    kcmp("import", "audit.zip", "--out", "copy")
    kcmp("export-masks", "copy", "--out", "masks.json")
    assert len(json.loads((tmp_path / "masks.json").read_text())["annotations"]) == 4 * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no file or directory nowhere"),
        ([], "no audit in"),
        (["photos", "-K", "0"], "confounders cannot be 0"),
        (["photos", "--preset", "best"], "preset"),
        (["photos", "--price", "cheap"], "2.50,10"),
        (["photos", "--target", "gpt"], "openai:NAME"),
        (["photos", "--helper", "manual:me"], "only be the target"),
        (["photos", "--dtype", "int3"], "dtype"),
    ],
)
def test_audit_invalid_option_prints_one_line_and_creates_no_directory(
    kcmp, target, tmp_path, arguments, message
):
    [line] = kcmp("audit", "--out", "audit", *arguments, code=1).err.splitlines()
    assert message in line
    assert not (tmp_path / "audit").exists()


def test_help_and_report_import_no_model_library(kcmp, target):
    kcmp("audit", "photos", "--out", "audit", *MODELS, "--yes")
    program = (
        "import sys; from kcmp_core.cli.main import cli\n"
        "cli(['--help'], standalone_mode=False)\n"
        "assert not {'numpy', 'torch'} & set(sys.modules)\n"
        "cli(['report', 'audit', '--json'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'openai', 'gradio'} & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
