"""The demo audit, its recording, and the lab page."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from kcmp_core import Audit
from kcmp_core.audit.export import reports
from kcmp_core.reporting import results
from tests.fakes import FakeChat, FakeHelper, guess_reply, make_fake_toolkit
from tests.ui.harness import AppClient, extract_text
from ui import demo_recording
from ui.server import demo


def test_demo_every_step_renders_without_model_and_is_read_only(shared_app):
    client = AppClient(shared_app[0])
    client.audit = demo.DEMO_ID
    for step in ("photos", "masks", "probes", "run", "results"):
        text = client.get_text(step)
        assert "Recorded on" in text and "cannot be shown" not in text
    assert 'id="figure-roc"' in client.get_html("results")
    shown = extract_text(client.get_html("results").split('id="targets"')[1].split("</section>")[0])
    assert re.search("fine-tuned.* Evidence consistent .* fine-tuned for .* No evidence", shown)
    assert "Hidden" in shown and "100% right" in shown and "Its caption" in shown
    assert demo.get_demo_handle().audit.notices() == []
    assert shared_app[1].created == []

    route = {"photo": client.get_ids("photo", "photos")[0]}
    assert "recording" in client.call_handler("remove_photo", route)["error"]
    assert "recording" in client.call_handler("start_task", task="run")["error"]
    client.call_checked("copy_demo")
    assert "writes the probes. hf:HuggingFaceTB/SmolVLM-500M-Instruct" in client.get_text("run")
    assert not any(edit["after_replies"] for edit in client.download_file("json").json()["edits"])
    client.call_checked("remove_photo", route)
    assert (
        len(client.get_ids("photo", "photos")) == len(demo.get_demo_handle().audit.photos.ids()) - 1
    )


def test_demo_concurrent_visitors_compute_results_and_report_once(shared_app, monkeypatch):
    calls = []

    def record_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))

    def visit_demo(_):
        client = AppClient(shared_app[0])
        client.audit = demo.DEMO_ID
        return client.get_text("results"), client.download_file("report").text

    demo._import_demo.cache_clear()
    record_calls(results, "run_analysis")
    record_calls(reports, "save_report")
    with ThreadPoolExecutor(6) as executor:
        ((page, report),) = set(executor.map(visit_demo, range(6)))
    assert sorted(calls) == ["run_analysis", "run_analysis", "save_report"]  # Two targets.
    assert "some objects are simply easier to guess" in page and "Did these models" in report


def test_record_demo_trains_only_on_suspects_and_audits_both_checkpoints(tmp_path):
    trained_on = set()

    def load_model(name, features, training=""):
        label = "fine-tuned" if "fine-tuned for 10 passes" in training else "published"
        return FakeChat(guess_reply, label) if training else FakeHelper()

    def train_model(checkpoints, features, examples, *args):
        trained_on.update(example.photo_id for example in examples)

    fakes = {"toolkit": make_fake_toolkit(), "load_model": load_model, "train": train_model}
    demo_recording.record_demo(tmp_path / "work", tmp_path, None, lambda _: None, **fakes)
    with Audit.import_archive(tmp_path / "audit.zip", tmp_path / "copy") as audit:
        case = audit.case()
        assert trained_on == {item.id for item in audit.photos.all() if item.group == "suspect"}
        assert len(trained_on) == len(case.holdout.photos) // 2
        assert [item.info.spec for item in audit.targets()] == ["fake:fine-tuned", "fake:published"]
    assert str(tmp_path) not in repr(case)


def test_lab_page_displays_scores_from_file(app, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "LAB_SCORES_PATH", scores := tmp_path / "lab.json")
    client = AppClient(app[0])
    assert "No lab scores" in client.get_text("lab")
    photos = [
        {"file": str(n), "member": n > 9, "reference": {}, "signals": {"3": {"probes": n / 20}}}
        for n in range(20)
    ]
    lab = {
        "base_model": "tiny",
        "auc": {"0": {"default": None}, "3": {"default": 0.91}},
        "intervals": {"0": {}, "3": {"default": [0.85, 0.96]}},
        "photos": photos,
    }
    scores.write_text(json.dumps(lab))
    assert "0.91 0.85 to 0.96" in client.get_text("lab")
    assert "AUC 1.00" in client.get_html("lab")
    assert "0.91" not in client.get_text("lab", show="0")


def test_lab_page_plots_recorded_exposure_curves(app):
    page = AppClient(app[0]).get_html("lab")
    for recipe in ("recaptioned", "grounded"):
        lab = json.loads((demo.EXPOSURE_DIRECTORY / f"{recipe}.json").read_bytes())
        figure = re.search(f'id="figure-{recipe}" data-figure="([^"]+)"', page)[1]
        traces = json.loads(html.unescape(figure))["data"]
        for method, trace in zip(("probes", "paper"), traces, strict=True):
            assert [round(epoch) for epoch in trace["x"]] == [0, 1, 3, 10]
            assert trace["y"] == [aucs[method] for aucs in lab["auc"].values()]
            auc, error = trace["y"][-1], trace["error_y"]
            bounds = [auc - error["arrayminus"][-1], auc + error["array"][-1]]
            assert bounds == pytest.approx(lab["intervals"]["10"][method])
