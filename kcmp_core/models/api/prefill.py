"""Requests that begin the assistant's reply: prefill, and vLLM's `prompt_logprobs`.

Neither is part of OpenAI's protocol. `models/feature_checks.py` tests whether a server has them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from ...types.generation import Reply, Request, Sampling
from .dispatch import AttemptResult
from .responses import parse_completion

# vLLM needs these. Ollama, llama.cpp and OpenRouter continue a final assistant message anyway.
# They are never dropped after an error, since vLLM would then silently begin a new reply.
_CONTINUATION_PARAMETERS = {"continue_final_message": True, "add_generation_prompt": False}


class _TokenLogProb(BaseModel):
    logprob: FiniteFloat
    decoded_token: str


class _PromptLogProbs(BaseModel):
    # One entry per prompt token, by token id. The first token has no probability.
    prompt_logprobs: list[dict[str, _TokenLogProb] | None]


def add_prefill(body: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Return the chat request `body` with the prefill of `request` as its final message."""
    if not request.prefill:
        return dict(body)
    messages = [*body["messages"], {"role": "assistant", "content": request.prefill}]
    # 0 returns the probability of each prompt token, and of no alternative.
    log_probs = {"prompt_logprobs": 0} if request.openings else {}
    return {**body, "messages": messages} | _CONTINUATION_PARAMETERS | log_probs


def parse_continuation(body: str, request: Request) -> Reply:
    """Return the reply in `body` to the prefilled `request`, or raise `ValueError`."""
    reply, _ = parse_completion(body)
    if request.openings:
        likelihoods = _parse_likelihoods(body, request.prefill, request.openings)
        return replace(reply, text="", failure="", truncated=False, likelihoods=likelihoods)
    text = reply.text.lstrip().removeprefix(request.prefill)  # Some servers echo the prefill.
    # A model that ends its reply at once generates a token, and no content.
    return replace(reply, text=text.strip(), failure="" if reply.output_tokens else reply.failure)


def score_openings(request: Request, send: Callable[[Request], AttemptResult]) -> AttemptResult:
    """Score the openings of `request`, calling `send` for each that is no prefix of another."""
    likelihoods: dict[str, float] = {}
    total = Reply()
    for longest in sorted(request.openings, key=len, reverse=True):
        if longest in likelihoods:
            continue
        prefixes = tuple(text for text in request.openings if longest.startswith(text))
        sampling = Sampling(max_tokens=1)
        reply = send(replace(request, sampling=sampling, prefill=longest, openings=prefixes))
        if not (isinstance(reply, Reply) and reply.likelihoods):
            return reply
        likelihoods = dict(zip(prefixes, reply.likelihoods, strict=True)) | likelihoods
        total = replace(
            reply,
            input_tokens=total.input_tokens + reply.input_tokens,
            output_tokens=total.output_tokens + reply.output_tokens,
        )
    return replace(total, likelihoods=tuple(likelihoods[text] for text in request.openings))


def _parse_likelihoods(body: str, text: str, prefixes: Sequence[str]) -> tuple[float, ...]:
    """Return the log probability of each of `prefixes` of `text`; () unless the prompt ends in it.

    Tokens are decoded one by one, which can lose their spaces, so offsets ignore whitespace.
    Of the tokens that make up one character, all but the last decode to "".
    """
    try:
        positions = _PromptLogProbs.model_validate_json(body).prompt_logprobs
    except ValidationError:
        return ()
    remaining, tokens = _remove_whitespace(text), []
    for position in reversed(positions):
        if not position or len(position) != 1:
            break
        [token] = position.values()
        if token.decoded_token and not remaining:
            break
        piece = _remove_whitespace(token.decoded_token)
        # The first token of `text` may begin inside the chat template.
        if not (remaining.endswith(piece) or piece.endswith(remaining)):
            return ()
        remaining = remaining[: max(0, len(remaining) - len(piece))]
        tokens.append((len(remaining), token.logprob))
    if remaining:
        return ()
    ends = (len(_remove_whitespace(prefix)) for prefix in prefixes)
    return tuple(sum(log_prob for start, log_prob in tokens if start < end) for end in ends)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
