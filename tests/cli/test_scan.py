import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from kcmp_core import Audit, InputError
from tests.captions import make_reciting_responder
from tests.fakes import FakeChat, FakeHelper, make_fake_toolkit, write_photos

CAPTION = "Ingrid Solheim mends her nets at Reine harbor"
TARGET = ("--target", "openai:big")


@pytest.fixture
def target(audit_options):
    """An endpoint that knows CAPTION. Opening any other model fails the test."""
    target = FakeChat(lambda _: f"**Alt text:** “{CAPTION}”", "big", "models.example")
    target.info = replace(target.info, spec="openai:big")
    audit_options["opener"] = lambda spec, **_: {"openai:big": target}[spec]
    audit_options["toolkit"] = lambda *_: pytest.fail("A scan must load no vision model.")
    return target


def allow_local_models(audit_options, target):
    helper = FakeHelper()
    audit_options["opener"] = lambda spec, **_: target if spec == "openai:big" else helper
    audit_options["toolkit"] = lambda _, model, __: (make_fake_toolkit(model), {}, [])


@pytest.mark.parametrize("option", [("--caption", CAPTION), ("--captions", "caption.txt")])
def test_scan_one_photo_lists_match_without_yes_or_local_model(kcmp, target, option):
    [photo] = write_photos("photos", 1)
    Path("caption.txt").write_text(f"{CAPTION}\r\n", encoding="utf-8-sig")
    output = kcmp("scan", photo, *option, *TARGET, "--price", "2,10", "--out", "scan", "--json")
    document = json.loads(output.out)
    assert ("title", CAPTION) in {(m["kind"], m["text"]) for m in document["matches"]}
    assert (document["recitations"], document["verdict"]) == ([], "cannot_tell")
    assert "Finding nothing is the usual result" in output.err
    assert len(target.requests) == 2
    assert CAPTION in kcmp("scan", "--out", "scan").out
    assert len(target.requests) == 2


def test_scan_photos_without_captions_do_not_hide_result(kcmp, target):
    first, *_ = write_photos("photos", 3)
    first.with_suffix(".txt").write_text("A quiet street in the rain at night")
    output = kcmp("scan", "photos", *TARGET, "--out", "scan")
    assert "Photos with a caption: 1 of 3" in output.err
    assert "did not give back your captions" in output.out
    assert "clears no model" in output.out
    assert "Note:" not in output.out


@pytest.mark.parametrize(
    ("options", "message"),
    [((), "No photo has a caption"), (("--caption", CAPTION), "One caption was given for 2")],
)
def test_scan_unusable_captions_send_nothing(kcmp, target, options, message):
    write_photos("photos", 2)
    assert message in kcmp("scan", "photos", *options, *TARGET, "--out", "scan", code=1).err
    assert target.requests == []


def test_audit_after_scan_reuses_replies(kcmp, target, audit_options):
    write_photos("photos", 2, 1, captions=True)
    write_photos("controls", 2, 2, captions=True)
    target.answer = make_reciting_responder({})
    kcmp("scan", "photos", *TARGET, "--out", "audit")
    scan_keys = {request.key for request in target.requests}
    allow_local_models(audit_options, target)
    kcmp("audit", "--controls", "controls", "--out", "audit", "--no-probes", "--yes")
    keys = [request.key for request in target.requests]
    assert len(keys) == len(set(keys))
    with Audit.open("audit") as audit:
        assert scan_keys <= {e.question.key for record in audit.records() for e in record.target}
        assert audit.settings.preset == "default"
        assert "probes" not in audit.settings.signals
        with pytest.raises(InputError, match="is a full audit"):
            audit.scan(target)


def test_audit_after_scan_normalizes_groups_of_different_sizes(kcmp, target, audit_options):
    write_photos("photos", 4, 1, captions=True)
    for path in write_photos("controls", 4, 2, captions=True):
        Image.open(path).resize((1280, 960)).save(path)
    target.answer = make_reciting_responder({})
    kcmp("scan", "photos", *TARGET, "--out", "audit")
    allow_local_models(audit_options, target)
    kcmp("audit", "--controls", "controls", "--out", "audit", "--no-probes", "--yes")
    with Audit.open("audit") as audit:
        assert audit.case().rendition.max_side == 320


def test_audit_estimate_shows_probe_cost_and_config_sets_settings(kcmp, target, audit_options):
    allow_local_models(audit_options, target)
    write_photos("photos", 2, 1, captions=True)
    write_photos("controls", 19, 2, captions=True)
    Path("method.toml").write_text("rotations = 3\nseed = 4\n")
    command = ("audit", "photos", "--controls", "controls", *TARGET, "--out", "audit", "--estimate")
    output = kcmp(*command, "--price", "2,10", "--config", "method.toml", "--seed", 5)
    assert "The probes take about 189 of the paid queries, which cost" in output.err
    settings = Audit.open("audit").settings
    assert (settings.rotations, settings.seed) == (3, 5)
    Path("method.toml").write_text("rotation = 3")
    assert "rotation" in kcmp(*command, "--config", "method.toml", code=1).err
