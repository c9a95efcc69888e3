"""The helper strategies: request counts, reply validation and failures."""

import json
from dataclasses import replace

import pytest

from kcmp_core.config import Settings
from kcmp_core.errors import HelperError
from kcmp_core.probes.builder import build_probes
from kcmp_core.probes.detection import find_objects
from kcmp_core.probes.helpers import create_helper
from kcmp_core.probes.helpers.base import RationalityQuery
from kcmp_core.types.generation import Reply
from tests.fakes import FakeChat, FakeHelper, make_fake_toolkit, make_image, make_structured_reply
from tests.probes.scenes import build_probes_by_kind, make_scene
from tests.probes.test_detection import StubDetector


def prepare_photo(tools, image):
    scene, objects = find_objects("photo", image, tools, Settings())
    return objects, build_probes(image, scene, objects, tools, Settings())


def make_rating_toolkit(transform):
    """Return a toolkit whose helper applies `transform` to its rating replies."""

    def make_reply(request):
        reply = make_structured_reply(request)
        return transform(reply) if '"ratings"' in request.prompt else reply

    return make_fake_toolkit(FakeChat(make_reply))


def test_chat_helper_three_objects_sends_three_requests_and_rates_without_image():
    helper = FakeChat(make_structured_reply)
    objects, probes = prepare_photo(make_fake_toolkit(helper), make_image(0))
    assert len(objects) == 3 and {probe.kind for probe in probes} == {"shape", "color"}
    assert [request.picture is not None for request in helper.requests] == [True, True, False]


def test_chat_helper_unlabeled_regions_sends_fourth_request():
    def make_reply(request):
        if '"name"' not in request.prompt:
            return make_structured_reply(request)
        count = int(request.prompt.split()[3])
        names = ["The Teapot"] + ["background"] * (count - 1)
        return json.dumps({"items": [{"number": n, "name": v} for n, v in enumerate(names, 1)]})

    helper = FakeChat(make_reply)
    objects, _ = prepare_photo(
        replace(make_fake_toolkit(helper), detector=StubDetector()), make_scene()[0]
    )
    assert [item.name for item in objects] == ["teapot"] and len(helper.requests) == 4


def test_chat_helper_json_after_reasoning_in_fence_is_parsed():
    wrapped = make_rating_toolkit(
        lambda reply: f"<think>{{hmm}}</think>Here:\n```json\n{reply}\n```"
    )
    assert build_probes_by_kind(make_scene(), wrapped) == build_probes_by_kind(
        make_scene(), make_rating_toolkit(str)
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda _: Reply(failure="timed out"),
        lambda _: Reply(refused=True),
        lambda _: "I cannot help with that.",
        lambda _: '{"items": []}',
        lambda _: '{"a":' + "[" * 100_000,
        lambda reply: reply[:-9],
        lambda reply: reply.replace("0.7", "7"),
        lambda reply: reply.replace("0.7", "NaN"),
        lambda reply: reply.replace('"cup": 0.7', '"saucer": 0.7'),
    ],
)
def test_chat_helper_invalid_ratings_raises_helper_error(transform):
    with pytest.raises(HelperError, match="fake:chat"):
        build_probes_by_kind(make_scene(), make_rating_toolkit(transform))


def test_chat_helper_malformed_reply_is_retried_once():
    invalid_replies = ["Sure!"]
    tools = make_rating_toolkit(lambda reply: invalid_replies.pop() if invalid_replies else reply)
    assert build_probes_by_kind(make_scene(), tools)["shape"].kept
    assert "could not be used" in tools.helper.requests[-1].prompt


@pytest.mark.parametrize("log_probs", [[float("nan")], []])
def test_ranking_helper_nan_or_missing_log_probs_raises_helper_error(log_probs):
    helper = FakeHelper()
    helper.likelihoods = lambda items: [log_probs * len(texts) for _, texts in items]
    with pytest.raises(HelperError, match="probabilities"):
        build_probes_by_kind(make_scene(), make_fake_toolkit(helper))


def test_rate_options_class_of_other_scenes_is_rated_lower():
    tools = make_fake_toolkit()
    tools.helper.likelihoods = lambda items: [[0, -20] for _ in items]
    query = RationalityQuery("shape", "A thing in a field.", "tractor", ("truck", "helicopter"))
    assert create_helper(tools).rate_options([query]) == [pytest.approx([1, 0.5])]
