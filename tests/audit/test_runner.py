"""Preparing photos and querying models through `Audit`."""

import threading
from dataclasses import replace
from itertools import count, groupby

import pytest

from kcmp_core import Audit, InputError
from kcmp_core.errors import (
    HelperError,
    ModelError,
    ModelUnavailableError,
    RunStoppedError,
    StoreError,
)
from kcmp_core.models.devices import SMALL_HELPER, SMALL_TARGET
from kcmp_core.types.generation import Question, Reply, Sampling
from kcmp_core.types.photo import View
from kcmp_core.types.usage import Cap, Prices
from tests.fakes import (
    FakeChat,
    FakeHelper,
    answer_first_option,
    create_filled_audit,
    create_prepared_audit,
    guess_reply,
    make_fake_toolkit,
    make_structured_reply,
    write_photos,
)

HOST = "models.example"


def get_request_keys(model):
    return [request.key for request in model.requests]


@pytest.mark.parametrize("k", [1, 3, 4])
def test_probe_accuracy_constant_first_option_equals_chance(tmp_path, k):
    audit = create_filled_audit(tmp_path, 1, 1, confounders=k, probe_form="choice")
    audit.run(answer_first_option)
    probes = [p for photo in audit.case().photos for p in photo.probes if p.probe.kept]
    assert len(probes) >= 2
    assert {p.accuracy for p in probes} == {1 / (k + 1)}


def test_prepare_same_seed_ignores_groups(tmp_path):
    def build_probes(name, seed, group):
        audit = create_filled_audit(tmp_path / name, 2, 0, seed=seed)
        audit.photos.change(audit.photos.ids()[0], group=group)
        audit.prepare()
        return audit.probes.page().items

    first = build_probes("a", 1, "suspect")
    assert first == build_probes("b", 1, "control")
    assert first != build_probes("c", 2, "suspect")


def test_run_repeated_sends_no_request_twice(tmp_path):
    toolkit, first, second = (
        make_fake_toolkit(),
        FakeChat(name="first"),
        FakeChat(guess_reply, "second"),
    )
    audit = create_prepared_audit(tmp_path, toolkit=toolkit)
    toolkit.helper.requests.clear()
    audit.run(first)
    Audit.open(tmp_path / "audit", toolkit=toolkit).run(first)
    audit.run(second)
    assert get_request_keys(first) == get_request_keys(second) == get_request_keys(toolkit.helper)
    assert len(set(get_request_keys(first))) == len(first.requests) == audit.summary().replies / 2
    assert [entry.info.spec for entry in audit.targets()] == ["fake:second", "fake:first"]
    assert {e.reply.text for r in audit.records("fake:first") for e in r.target} == {"A"}


def test_questions_interleave_groups_and_keep_images_contiguous(tmp_path):
    audit, target = create_prepared_audit(tmp_path, 3, 3), FakeChat()
    photos = [key for key, _ in groupby(q.view.photo_id for q in audit.questions(target))]
    groups = [audit.photos.get(photo).photo.group for photo in photos]
    assert [set(groups[index : index + 2]) for index in (0, 2, 4)] == [{"suspect", "control"}] * 3
    audit.run(target)
    image_keys = [key for key, _ in groupby(request.picture.key for request in target.requests)]
    assert len(image_keys) == len(set(image_keys))


def test_change_settings_invalidates_only_dependent_questions(tmp_path):
    audit, target = create_prepared_audit(tmp_path, 1, 0), FakeChat()
    audit.run(target)
    target.requests.clear()
    audit.change_settings(temperature=0.9)
    audit.run()
    assert len(target.requests) == audit.settings.rotations * audit.summary().kept
    audit.change_settings(temperature=0.3)
    assert list(audit.questions()) == []


def test_run_resumed_retries_failures_but_not_refusals(tmp_path):
    audit, counter = create_prepared_audit(tmp_path, 1, 0), count()
    target = FakeChat(lambda _: Reply(failure="HTTP 500") if next(counter) else Reply(refused=True))
    audit.run(target)
    total = len(audit.record(audit.photos.ids()[0]).target)
    assert audit.case().photos[0].outcomes == {"refused": 1, "failed": total - 1}
    assert "failed" in audit.status().message

    target.answer, target.requests = guess_reply, []
    audit.run()
    assert len(target.requests) == total - 1
    assert audit.case().photos[0].outcomes == {"refused": 1, "answered": total - 1}


@pytest.mark.parametrize(
    ("form", "reply", "message"),
    [
        ("choice", "A sunny day.", "unreadable"),
        ("open", Reply(refused=True), "48 were refusals"),
        ("open", Reply(failure="HTTP 503"), "HTTP 503"),
    ],
)
def test_run_unusable_replies_stops_early(tmp_path, form, reply, message):
    audit = create_prepared_audit(tmp_path, 4, 4, probe_form=form, rotations=4)
    target = FakeChat(lambda _: reply)
    total = len(list(audit.questions(target)))
    with pytest.raises(RunStoppedError, match=message):
        audit.run(target)
    assert len(target.requests) < 0.7 * total
    assert audit.status().state == "stopped"


def test_run_reply_with_lone_surrogate_is_stored(tmp_path):
    audit = create_prepared_audit(tmp_path, 1, 0)
    audit.run(FakeChat(lambda _: "A. é\x00\ud83d"), keep_going=True)
    assert {e.reply.text for e in next(audit.records()).target} == {"A. é\x00?"}


def test_run_keep_going_finishes_despite_unreadable_replies(tmp_path):
    audit = create_prepared_audit(tmp_path, 3, 3, probe_form="choice")
    audit.run(FakeChat(lambda _: "A sunny day."), keep_going=True)
    assert list(audit.questions()) == []


def test_run_model_change_midway_stops_and_is_reported(tmp_path):
    audit, counter = create_prepared_audit(tmp_path, 1, 1), count()
    target = FakeChat(lambda _: Reply("A", "v1" if next(counter) < 5 else "v2"), "v1", HOST)
    with pytest.raises(RunStoppedError, match="now reports v2"):
        audit.run(target)
    assert len(target.requests) == 6
    with pytest.raises(RunStoppedError, match=r"two models cannot make one verdict.*--ask-again"):
        audit.run()
    assert len(target.requests) == 6
    audit.run(keep_going=True)
    assert audit.case().reported_models == ("v1", "v2")


def test_run_model_change_between_runs_stops(tmp_path):
    audit, target = create_prepared_audit(tmp_path, 1, 1), FakeChat(name="v1", remote_host=HOST)
    audit.run(target, photo_ids=audit.photos.ids("suspect"))
    target.info = replace(target.info, model_id="v2")  # The name that the fake reports.
    audit.test_connection()
    assert audit.case().reported_models == ("v1",)
    with pytest.raises(RunStoppedError, match="now reports v2"):
        audit.run()


def test_run_cap_reached_resumes_after_removal(tmp_path):
    audit, target = create_prepared_audit(tmp_path, 1, 1), FakeChat(remote_host=HOST)
    audit.use(target)
    audit.set_prices("target", Prices(10, 0))
    [planned] = [role for role in audit.estimate().roles if role.role == "target"]
    assert (target.requests, planned.recipient) == ([], HOST)
    with pytest.raises(RunStoppedError, match="cap"):
        audit.run(cap=Cap(queries=10))
    assert len(target.requests) == 9  # The tenth was the image check.
    assert audit.results().verdict.finding == "cannot_tell"
    audit.run(cap=Cap())
    assert len(target.requests) == planned.queries
    [used] = [usage for usage in audit.case().usage if usage.role == "target"]
    assert used.spend == pytest.approx((planned.queries + 3) * 100 * 10 / 1e6)
    assert audit.estimate().queries == 0


def test_prices_other_model_are_not_inherited(tmp_path):
    audit = create_filled_audit(tmp_path, 1, 0)
    audit.use(FakeChat(name="cheap", remote_host=HOST))
    audit.set_prices("target", Prices(0, 0))
    expensive = FakeChat(name="dear", remote_host=HOST)
    assert audit.estimate(expensive).cost is None
    with pytest.raises(InputError, match="needs the prices"):
        audit.run(expensive, cap=Cap(spend=1))


def test_estimate_unprepared_photos_approximates_and_bounds_queries(tmp_path):
    audit, target = create_filled_audit(tmp_path), FakeChat()
    audit.change_settings(probes_per_photo=20, kinds=["shape"])
    [planned] = [role for role in audit.estimate(target).roles if role.role == "target"]
    audit.run(target)
    assert len(target.requests) == pytest.approx(planned.queries, rel=0.25)
    assert planned.most_queries > 2 * len(target.requests)


def test_run_target_without_image_input_fails_before_preparation(tmp_path):
    toolkit, target = make_fake_toolkit(), FakeChat(remote_host=HOST)
    target.ask = lambda requests: ((request, Reply("Blue")) for request in requests)
    audit = create_filled_audit(tmp_path, toolkit=toolkit)
    with pytest.raises(ModelError, match="see pictures"):
        audit.run(target)
    assert (toolkit.detector.calls, audit.status().state) == (0, "failed")


def test_job_second_handle_observes_and_stops_but_cannot_start(tmp_path):
    audit, started, resume = create_prepared_audit(tmp_path), threading.Event(), threading.Event()
    target = FakeChat(lambda _: (started.set(), resume.wait(60)) and "A")
    thread = audit.start("run", target)
    assert started.wait(60)
    tab = Audit.open(tmp_path / "audit", toolkit=make_fake_toolkit())
    assert (tab.status().state, tab.status().stage) == ("running", "Asking the target")
    with pytest.raises(StoreError, match="already being"):
        tab.start("run", target)
    with pytest.raises(StoreError, match="already being"):
        tab.change_settings(seed=1)
    tab.stop()
    resume.set()
    thread.join()
    assert (tab.status().state, tab.summary().replies) == ("stopped", 1)
    tab.run(target)
    assert (audit.status().state, len(set(get_request_keys(target)))) == (
        "finished",
        len(target.requests),
    )


def make_opener(opened, missing=()):
    def opener(spec, **options):
        opened.append((spec, options["dtype"]))
        if spec in missing:
            raise ModelUnavailableError(spec)
        model = FakeHelper(spec)
        model.info = replace(model.info, spec=spec)
        return model

    return opener


@pytest.fixture
def cpu_default_helper(monkeypatch):
    monkeypatch.setattr("kcmp_core.models.devices.get_default_helper", lambda *_: SMALL_HELPER)


def test_reference_same_as_target_is_replaced_or_rejected(tmp_path, cpu_default_helper):
    toolkit, opened = make_fake_toolkit(), []
    create_prepared_audit(tmp_path, 1, 0, toolkit=toolkit)
    audit = Audit.open(tmp_path / "audit", toolkit=toolkit, opener=make_opener(opened))
    audit.run(toolkit.helper)
    assert set(opened) == {(SMALL_HELPER, "support")}
    assert audit.targets()[0].reference.model_id == SMALL_HELPER
    audit.use(reference=toolkit.helper)
    with pytest.raises(InputError, match="same model as the target"):
        audit.run()


@pytest.mark.parametrize("role", ["helper", "reference"])
def test_fallback_model_is_reported_and_pinned(tmp_path, monkeypatch, role):
    monkeypatch.setattr("kcmp_core.models.devices.get_default_helper", lambda *_: "hf:large")
    write_photos(tmp_path / "photos", 2)
    opened, missing = [], {"hf:large"}
    for photo in sorted((tmp_path / "photos").iterdir()):
        audit = Audit(
            tmp_path / "audit",
            opener=make_opener(opened, missing),
            toolkit=lambda lineup, helper, pinned: (make_fake_toolkit(helper), {}, []),
        )
        audit.use(
            helper=FakeChat(make_structured_reply, "paid", HOST) if role == "reference" else None
        )
        audit.add_photos(photo)
        opened.clear()
        audit.run(answer_first_option)
        missing.clear()
    assert {spec for spec, _ in opened} == {SMALL_HELPER}
    [notice] = audit.notices()
    assert f"The {role} hf:large could not be downloaded, so {SMALL_HELPER} stands in" in notice


def test_run_without_target_uses_default_with_notice(tmp_path):
    create_prepared_audit(tmp_path, 1, 0)
    opened = []
    audit = Audit.open(tmp_path / "audit", toolkit=make_fake_toolkit(), opener=make_opener(opened))
    audit.run()
    assert opened == [(SMALL_TARGET, "auto")]
    assert "No target was named" in audit.case().notices[0]


def test_run_photo_ids_without_reference_limits_queries(tmp_path):
    audit = create_filled_audit(tmp_path)
    audit.run(answer_first_option, photo_ids=audit.photos.ids()[:1], reference=False)
    assert [(bool(r.target), r.reference) for r in audit.records()] == [(True, ())] + [
        (False, ())
    ] * 3


def test_run_functions_with_same_name_keep_separate_replies(tmp_path):
    def make_constant_model(letter):
        return lambda image, prompt: letter

    audit = create_prepared_audit(tmp_path, 1, 0)
    targets = [
        make_constant_model("A"),
        make_constant_model("B"),
        lambda p, q: "C",
        lambda p, q: "D",
    ]
    for target, letter in zip(targets, "ABCD", strict=True):
        audit.run(target)
        assert {e.reply.text for e in next(audit.records(target)).target} == {letter}


def test_run_reopened_python_target_must_be_passed_again(tmp_path):
    create_prepared_audit(tmp_path, 1, 0).run(answer_first_option, reference=False)
    reopened = Audit.open(tmp_path / "audit")
    with pytest.raises(InputError, match=r"target of this audit, python:answer_first.*Pass it"):
        reopened.run()
    reopened.use(target=answer_first_option, reference="none")
    assert reopened.estimate().queries == 0


def test_prepare_helper_error_fails_only_that_photo(tmp_path):
    toolkit = make_fake_toolkit()
    audit, detect = create_filled_audit(tmp_path, 3, 0, toolkit=toolkit), toolkit.detector.detect

    def fail_once(image, names):
        toolkit.detector.detect = detect
        raise HelperError("The helper said nothing.")

    toolkit.detector.detect = fail_once
    [(failed, reason)] = audit.prepare().items()
    assert (audit.photos.get(failed).state, audit.photos.get(failed).note) == ("failed", reason)
    assert audit.summary().prepared == 2
    assert (audit.prepare(), audit.summary().prepared, toolkit.detector.calls) == ({}, 3, 3)


def test_prepare_remote_helper_is_capped_and_cached(tmp_path):
    helper = FakeChat(make_structured_reply, "paid", HOST)
    audit = create_filled_audit(tmp_path, toolkit=make_fake_toolkit(helper))
    with pytest.raises(RunStoppedError, match="cap"):
        audit.prepare(cap=Cap(queries=6))
    assert len(helper.requests) == 5
    assert audit.prepare(cap=Cap()) == {}
    assert len(set(get_request_keys(helper))) == len(helper.requests) == 4 * 3
    [used] = audit.usage()
    assert (used.role, used.usage.queries) == ("helper", 4 * 3 + 2)


def test_prepare_remote_helper_runs_concurrently(tmp_path):
    barrier = threading.Barrier(4, timeout=60)
    helper = FakeChat(
        lambda request: [barrier.wait(), make_structured_reply(request)][1], "own", "localhost"
    )
    assert (
        create_prepared_audit(tmp_path, toolkit=make_fake_toolkit(helper)).summary().prepared == 4
    )


def test_prepare_unusable_helper_stops_early_and_evicts_replies(tmp_path):
    helper = FakeChat(lambda _: "Sure!", "paid", HOST)
    audit = create_filled_audit(tmp_path, 10, 0, toolkit=make_fake_toolkit(helper))
    audit.change_lineup(concurrency=1)
    with pytest.raises(RunStoppedError, match="8 of 8 photos could not be prepared"):
        audit.prepare()
    helper.answer = make_structured_reply
    assert (audit.prepare(), audit.summary().prepared) == ({}, 10)


def test_ask_custom_questions_are_sent_once_and_not_scored(tmp_path):
    audit, target = create_prepared_audit(tmp_path, 1, 0), FakeChat(lambda _: "Mine")
    audit.run(target)
    case, revision = audit.case(), audit.revision()
    questions = [Question(View(audit.photos.ids()[0], "gray"), "Why?", Sampling(), "recall")]
    target.requests.clear()
    audit.ask(questions)
    audit.ask(questions)
    assert ([e.reply.text for e in audit.exchanges(questions)], len(target.requests)) == (
        ["Mine"],
        1,
    )
    assert audit.case().photos == case.photos
    assert audit.revision() != revision


def test_results_records_each_analysis_once(tmp_path):
    audit = create_prepared_audit(tmp_path, 3, 3)
    audit.run(FakeChat(guess_reply))
    assert audit.results().earlier == audit.results().earlier == []
    audit.photos.remove(audit.photos.ids()[0])
    [earlier] = audit.results().earlier
    assert (earlier.target, earlier.suspects) == ("fake:chat", 3)


def test_use_url_with_password_is_not_stored(tmp_path):
    audit = create_filled_audit(tmp_path, 1, 0)
    with pytest.raises(InputError):
        audit.use("server:name@http://user:hunter2@127.0.0.1:9/v1")
    assert not any(b"hunter2" in path.read_bytes() for path in audit.folder.glob("audit.*"))


def test_run_caption_signal_alone_embeds_photos_without_detector(tmp_path):
    toolkit = make_fake_toolkit()
    options = {"captions": True, "toolkit": toolkit, "signals": ["caption_recall"]}
    with create_filled_audit(tmp_path, **options) as audit:
        audit.prepare([audit.photos.ids()[0]], probes=False)
        audit.run(FakeChat(guess_reply))
        assert toolkit.detector.calls == 1
        # The photo whose objects were found is scored like the others.
        assert {record.scene.detections for record in audit.records()} == {()}
