"""Prefill and prompt_logprobs, against mocks of vLLM's protocol."""

import re
from dataclasses import replace

import pytest

from kcmp_core.models.factory import create_model
from kcmp_core.models.feature_checks import has_feature
from kcmp_core.protocols import ask_all
from kcmp_core.types.generation import Question
from kcmp_core.types.photo import View
from kcmp_core.utils.hashing import hash_json
from tests.mock_server import make_completion
from tests.models.api.helpers import REQUEST, ask_server, generate_reply_text, make_error

CONTINUATIONS = {"six,": " seven, eight", "hippopotam": "us."}
SCORING_REQUEST = replace(REQUEST, openings=("A", "A red", "A red ferry"))


def add_prompt_logprobs(response, tokens, log_probs):
    """Add the prompt's `tokens` as vLLM lists them, after those of a chat template."""
    pairs = [("<image>", -9999.0), ("Assistant:", -7.0), *zip(tokens, log_probs, strict=True)]
    response.body["prompt_logprobs"] = [None] + [
        {str(index): {"logprob": log_prob, "rank": 3, "decoded_token": token}}
        for index, (token, log_prob) in enumerate(pairs)
    ]
    return response


def make_vllm_handler(continue_text=lambda call: " and so on", get_log_prob=lambda call: -1.0):
    """Like vLLM, begin a new reply unless both continuation parameters are set."""

    def respond(call):
        body = call.body
        if not body.get("continue_final_message") or body.get("add_generation_prompt", True):
            return make_completion(generate_reply_text(call))
        text = CONTINUATIONS.get(call.prefill.split()[-1]) or continue_text(call)
        response = make_completion(text, "length")
        if body.get("prompt_logprobs") is None:
            return response
        tokens = re.findall(r" ?\S{1,3}", call.prefill)
        return add_prompt_logprobs(response, tokens, [get_log_prob(call)] * len(tokens))

    return respond


def test_request_key_without_prefill_is_unchanged():
    assert REQUEST.key == hash_json("plain", "What is it?", 32, 0.3, 0.9, 7)
    variants = (REQUEST, replace(REQUEST, prefill="A"), replace(REQUEST, openings=("A",)))
    assert len({request.key for request in variants}) == 3
    assert Question(View("p"), "?", prefill="A").key != Question(View("p"), "?").key


def test_api_model_prefill_is_final_assistant_message(start_mock_server):
    url, calls = start_mock_server(make_vllm_handler())
    assert ask_server(url, replace(REQUEST, prefill="A red")).text == "and so on"
    assert calls[0].body["messages"][1] == {"role": "assistant", "content": "A red"}
    ask_server(url)
    assert "continue_final_message" not in calls[1].body


@pytest.mark.parametrize(
    ("content", "expected"),
    [("A red ferry", "ferry"), (" ferry", "ferry"), (None, ""), (" \n", "")],
)
def test_api_model_echoed_or_empty_continuation_takes_one_call(
    start_mock_server, content, expected
):
    url, calls = start_mock_server(lambda _: make_completion(content, "length"))
    reply = ask_server(url, replace(REQUEST, prefill="A red"))
    assert (reply.text, reply.failure, len(calls)) == (expected, "", 1)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([" A", " red", " fer", "ry"], (-1, -3, -15)),
        (["A", "red", "fer", "ry"], (-1, -3, -15)),  # SentencePiece decodes without the spaces.
        ([":A", " red", " ", "ferry"], (-1, -3, -15)),
        ([" A", " red", "", " ferry"], (-1, -3, -15)),  # The first byte of a character is empty.
        (["", "", " A", " red ferry"], (-7, -15, -15)),
        ([" A red", " ferry", "<end>", "Assistant:"], ()),  # The server began a new reply.
    ],
)
def test_api_model_openings_sum_prompt_logprobs(start_mock_server, tokens, expected):
    url, calls = start_mock_server(
        lambda _: add_prompt_logprobs(make_completion("."), tokens, [-1, -2, -4, -8])
    )
    reply = ask_server(url, SCORING_REQUEST)
    assert (reply.likelihoods, reply.text, reply.failure) == (expected, "", "")
    [call] = calls
    assert (call.prefill, call.body["max_tokens"], len(call.images)) == ("A red ferry", 1, 1)


def test_api_model_unrelated_openings_take_one_call_each(start_mock_server):
    url, calls = start_mock_server(make_vllm_handler())
    reply = ask_server(url, replace(REQUEST, openings=("Yes", "No", "No way")))
    assert (reply.likelihoods, reply.input_tokens, len(calls)) == ((-1, -1, -2), 200, 2)


def echo_continuation(call):
    return make_completion(call.prefill + CONTINUATIONS.get(call.prefill.split()[-1], ""))


@pytest.mark.parametrize(
    ("respond", "expected"),
    [
        (make_vllm_handler(), (True, True)),
        (echo_continuation, (True, False)),
        (lambda _: make_completion("One, two"), (False, False)),
        # A new reply that picks up the thread is still not a continuation.
        (lambda c: make_completion("seven" if "six" in c.prefill else "The hippo"), (False, False)),
        (lambda _: make_error(400, "Unknown parameter: continue_final_message"), (False, False)),
        (lambda _: make_completion(None, "length", reasoning="seven"), (False, False)),
    ],
)
def test_has_feature_reports_what_server_does(start_mock_server, respond, expected):
    url, calls = start_mock_server(respond)
    model = create_model(f"server:m@{url}/v1")
    assert (has_feature(model, "prefill"), has_feature(model, "probabilities")) == expected
    assert len(calls) <= 3


def test_api_model_rejected_prefill_is_not_resent_as_new_reply(start_mock_server):
    error = make_error(400, "continue_final_message is set but the final message does not appear")
    url, calls = start_mock_server(lambda _: error)
    requests = [replace(REQUEST, prefill=prefill) for prefill in ("A", "A red")]
    assert all(reply.failure for reply in ask_all(create_model(f"server:m@{url}/v1"), requests))
    assert [call.body["continue_final_message"] for call in calls] == [True, True]
