"""Replies that are no answers, from a loopback server and in a saved audit."""

from itertools import count

import pytest

from kcmp_core import Audit
from kcmp_core.models.health_check import IMAGE_CHECK_REQUEST
from kcmp_core.parsing.non_answers import has_hidden_tokens, is_error_message
from kcmp_core.storage.database import encode
from kcmp_core.storage.metadata import SCREENED_REVISIONS
from kcmp_core.types.generation import Reply
from tests.fakes import FakeChat
from tests.mock_server import make_completion
from tests.models.api.helpers import create_endpoint_audit, with_image_check

CAPTION = "Boats in a harbor at dawn"
NOTICE = "We are experiencing high demand. Please try again later."


def list_replies(audit):
    return [exchange.reply for record in audit.records() for exchange in record.target]


def save_raw_replies(audit, replies):
    """Store `replies` for the first questions and CAPTION for the rest, without any check."""
    target = FakeChat(lambda request: CAPTION, remote_host="localhost")
    audit.run(target)
    keys = [exchange.question.key for record in audit.records() for exchange in record.target]
    for key, reply in zip(keys, replies, strict=False):
        audit._store.db.execute("UPDATE replies SET data = ? WHERE request = ?", encode(reply), key)
    audit._store.save_field(SCREENED_REVISIONS, {})
    target.requests.clear()
    return target


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[Gateway error] no healthy upstream", True),
        ("[Proxy Error] cannot read the picture", True),
        ("502 Bad Gateway", True),
        ("**Error:** model_overloaded", True),
        ("litellm.RateLimitError: slow down", True),
        ("<!DOCTYPE html><title>Sign in</title>", True),
        ("A laptop shows error 404.", False),
        ("Trial and Error", False),
        ("[Untitled] Route 404, 1972", False),
        ('{"colors_seen": [], "note": "error 500"}', False),
    ],
)
def test_is_error_message_needs_two_signs_and_no_description(text, expected):
    assert is_error_message(text) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Boats in a harbor", True), ("a dog " * 16, False), ("港に浮かぶ小さな船と朝日", False)],
)
def test_has_hidden_tokens_compares_text_with_limit(text, expected):
    assert has_hidden_tokens(text, 32) is expected


@pytest.mark.parametrize(
    "notice",
    [NOTICE, "Service busy", "Unauthorized", "当前分组上游负载已饱和，请稍后再试 (request id: {})"],
)
def test_run_repeated_notice_is_asked_again(start_mock_server, tmp_path, notice):
    counter = count()

    def respond(call):
        index = next(counter)
        return make_completion(notice.format(index) if 4 <= index < 20 else CAPTION)

    url, calls = start_mock_server(with_image_check(respond))
    audit = create_endpoint_audit(tmp_path, url, concurrency=1)
    audit.run()
    replies = list_replies(audit)
    assert {(reply.text, reply.failure) for reply in replies} == {(CAPTION, "")}
    assert len(calls) == audit.budget.spent.queries == 1 + len(replies) + 16


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ("White.", "Nets"),
        ("A", "Nets"),
        ("Light beige", "Nets"),
        ("The man is standing outside.", "Nets"),
        ("I cannot help with that.", "Nets"),
        ("Ohne Titel, aus der Serie Heimkehr", "Ohne Titel (aus der Serie Heimkehr)"),
    ],
)
def test_run_honest_repeated_reply_is_kept(tmp_path, text, caption):
    audit = create_endpoint_audit(tmp_path, "http://localhost")
    for photo_id in audit.photos.ids():
        audit.photos.change(photo_id, captions=caption)
    audit.run(target := FakeChat(lambda request: text, remote_host="localhost"), keep_going=True)
    assert [reply.failure for reply in list_replies(audit)] == [""] * len(target.requests)


@pytest.mark.parametrize(
    "replies",
    [
        [Reply(NOTICE)] * 12,
        [Reply("Your balance is low, so please top up your account.")] * 12,
        [Reply("Error: 503 Service Unavailable")],
        [Reply(""), Reply("Boats in a", truncated=True)],
    ],
)
def test_case_saved_non_answers_fail_and_are_asked_again(tmp_path, replies):
    audit = create_endpoint_audit(tmp_path, "http://localhost")
    target = save_raw_replies(audit, replies)
    assert sum(photo.outcomes.get("failed", 0) for photo in audit.case().photos) == len(replies)
    audit.run(target)
    assert len(target.requests) == len(replies)
    assert {reply.text for reply in list_replies(audit)} == {CAPTION}


def test_export_archive_oversized_saved_reply_is_importable(tmp_path):
    audit = create_endpoint_audit(tmp_path, "http://localhost", 1)
    save_raw_replies(audit, [Reply("x" * 33_000_000)])
    audit.export_archive(tmp_path / "audit.zip")
    imported = Audit.import_archive(tmp_path / "audit.zip", tmp_path / "imported")
    assert "33,000,000 characters" in list_replies(imported)[0].failure


@pytest.mark.parametrize("style", ["untagged", "hidden"])
def test_run_reasoning_without_tags_gets_more_tokens(start_mock_server, tmp_path, style):
    def respond(call):
        answer = "Green" if call.prompt == IMAGE_CHECK_REQUEST.prompt else CAPTION
        limit = call.body["max_tokens"]
        if style == "hidden":  # It thinks only about real photos, and returns no thoughts.
            is_cut = answer == CAPTION and limit < 1000
            return make_completion("Boats in a", "length") if is_cut else make_completion(answer)
        if limit < 1000:
            return make_completion("Let me see. " * (limit // 4), "length")
        return make_completion(f"Let me see.</think>{answer}")

    url, calls = start_mock_server(respond)
    audit = create_endpoint_audit(tmp_path, url, 1, concurrency=1)
    audit.run()
    replies = list_replies(audit)
    assert {(reply.text[-len(CAPTION) :], reply.failure) for reply in replies} == {(CAPTION, "")}
    assert len(calls) <= 1 + len(replies) + 1
