"""Find stored replies that are no answers, and mark them as failures so that they are asked again.

No rule reads a photo's group, a score, or which caption variant was published. A repeated text is
kept or rejected for all photos alike, and a question is asked again with its own seed. So a retry
cannot favor a group, and the permutation test stays valid.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ...limits import MAX_REPLY_LENGTH
from ...parsing import non_answers
from ...parsing.answers import parse_free_text
from ...parsing.cleanup import strip_reasoning
from ...storage.metadata import REJECTED_TEMPLATES, SCREENED_REVISIONS
from ...storage.store import Store
from ...text import split_words, stems
from ...types.generation import Exchange, ModelInfo, Question, Reply
from ...types.scores import PhotoRecord
from ..request_set import RequestSet

_MIN_REPEATS, _MIN_PHOTOS, _MIN_PROMPTS = 4, 2, 3
_MIN_WORDS_TO_MASK = 5


@dataclass
class _Occurrences:
    """Where one template was the reply to an open question."""

    count: int = 0
    prompts: set[str] = field(default_factory=set)
    is_related: dict[str, bool] = field(default_factory=dict)  # By photo id.


def get_template(text: str) -> str:
    """Return the words of `text` after any reasoning. In a sentence, numbers are masked."""
    words = split_words(strip_reasoning(text))
    masked = ["#" if re.search(r"\d", word) else word for word in words]
    return " ".join(masked if len(masked) - masked.count("#") >= _MIN_WORDS_TO_MASK else words)


def describe_repetition(template: str) -> str:
    """Return the failure of a reply that matches the rejected `template`."""
    return f"one unrelated text for many photos and questions: {template[:200]!r}"


def may_be_notice(reply: Reply) -> bool:
    """Return whether `reply` would be suspicious if many photos got it.

    A model honestly repeats a letter, a description or a refusal.
    """
    text = strip_reasoning(reply.text)
    if reply.failure or reply.truncated or len("".join(split_words(text))) < 2:
        return False
    is_refusal = parse_free_text(reply)[0] == "refused"
    is_description = non_answers.is_image_description(text)
    return not is_refusal and bool(non_answers.count_error_signs(text) or not is_description)


def screen_all_replies(store: Store) -> None:
    """Screen the replies of every target in `store`, and of its reference."""
    for entry in store.replies.list_targets():
        for model in filter(None, (entry.info, entry.reference)):
            screen_replies(store, model, entry.info)


def screen_replies(store: Store, model: ModelInfo, target: ModelInfo) -> None:
    """Mark the non-answers of `model` to the questions for `target`, if it has new replies."""
    cache = store.replies
    if model.is_local:  # No gateway lies between KCMP and its own weights.
        return
    if store.get_field(SCREENED_REVISIONS).get(model.key) == (
        revision := cache.get_revision(model)
    ):
        return
    known = set(store.get_field(REJECTED_TEMPLATES).get(model.key, ()))
    failures: dict[str, str] = {}
    keys_by_template: dict[str, list[str]] = defaultdict(list)
    candidates, may_be_cut, is_reasoning_model = set(), False, False
    for key, reply in cache.iter_successful_replies(model):
        if reply.refused or not reply.text.strip():
            may_be_cut |= not (reply.refused or reply.likelihoods)
        elif len(reply.text) > MAX_REPLY_LENGTH:
            failures[key] = non_answers.limit_reply_size(reply).failure
        elif non_answers.is_error_message(reply.text):
            failures[key] = non_answers.describe_non_answer(reply.text)
        else:
            may_be_cut |= reply.truncated or non_answers.is_empty(reply.text)
            is_reasoning_model |= strip_reasoning(reply.text) != reply.text
            keys = keys_by_template[template := get_template(reply.text)]
            keys.append(key)
            if len(keys) == _MIN_REPEATS and may_be_notice(reply):
                candidates.add(template)
    rejected = set(known)
    if candidates - known or (may_be_cut and model.is_remote):
        records = RequestSet(store, store.list_grouped_ids(), target).iter_records(None)
        occurrences: dict[str, _Occurrences] = defaultdict(_Occurrences)
        all_prompts: set[str] = set()
        for record in records:
            exchanges = cache.get_exchanges(model, [e.question for e in record.target])
            if model.is_remote:
                failures |= _find_cut_replies(exchanges, is_reasoning_model)
            all_prompts |= {_get_prompt_key(question) for question, _ in _iter_open(exchanges)}
            _count_occurrences(record, exchanges, candidates, occurrences)
        rejected |= {t for t, found in occurrences.items() if _is_notice(found, len(all_prompts))}
    for template in rejected:
        failures |= dict.fromkeys(keys_by_template[template], describe_repetition(template))
    with store.db.transaction():
        cache.mark_failed(model, failures)
        if rejected != known:
            store.update_field(REJECTED_TEMPLATES, lambda old: old | {model.key: sorted(rejected)})
        if not failures:
            store.update_field(SCREENED_REVISIONS, lambda old: old | {model.key: revision})


def _iter_open(exchanges: Iterable[Exchange]) -> Iterator[tuple[Question, Reply]]:
    """Yield the questions without options or a given beginning, with their replies."""
    for exchange in exchanges:
        question, reply = exchange.question, exchange.reply
        if reply and not (question.options or question.prefill or question.openings):
            yield question, reply


def _get_prompt_key(question: Question) -> str:
    """Color prompts differ only in the object's name, and honestly share their answers."""
    return "color" if question.view.kind in ("color", "gray") else question.prompt


def _find_cut_replies(exchanges: Iterable[Exchange], is_reasoning_model: bool) -> dict[str, str]:
    failures = {}
    for exchange in exchanges:
        question, reply = exchange.question, exchange.reply
        if not reply or reply.failure or reply.refused or question.prefill or question.openings:
            continue
        if non_answers.is_empty(reply.text):
            failures[question.key] = non_answers.describe_non_answer(reply.text)
        elif reply.truncated:
            is_unclosed = is_reasoning_model and strip_reasoning(reply.text) == reply.text
            if is_unclosed or non_answers.has_hidden_tokens(
                reply.text, question.sampling.max_tokens
            ):
                failures[question.key] = "reasoning used up the token limit"
    return failures


def _count_occurrences(
    record: PhotoRecord,
    exchanges: Iterable[Exchange],
    candidates: Collection[str],
    occurrences: Mapping[str, _Occurrences],
) -> None:
    """Add the `exchanges` of `record` to the `occurrences` of each template in `candidates`."""
    photo, scene = record.photo, record.scene
    context = [*photo.captions, *photo.twins, *photo.keywords, *photo.credits]
    context += [scene.description if scene else "", *(item.name for item in record.objects)]
    repeats: Counter[str] = Counter()
    for question, reply in _iter_open(exchanges):
        if (template := get_template(reply.text)) in candidates:
            repeats[template] += 1
            occurrences[template].prompts.add(_get_prompt_key(question))
        elif not reply.failure:
            context.append(reply.text)
    context_stems = set(stems(" ".join(context))) if repeats else set()
    for template, count in repeats.items():
        # Short words are mostly function words, which any two texts share.
        words = {stem for stem in stems(template) if len(stem) > 3 or not stem.isascii()}
        occurrences[template].count += count
        occurrences[template].is_related[photo.id] = 2 * len(words & context_stems) >= len(words)


def _is_notice(found: _Occurrences, prompt_count: int) -> bool:
    """A gateway's notice depends on neither the photo nor the prompt, unlike a shared caption."""
    photo_count, related_count = len(found.is_related), sum(found.is_related.values())
    is_repeated = found.count >= _MIN_REPEATS and photo_count >= _MIN_PHOTOS
    ignores_prompt = len(found.prompts) >= min(_MIN_PROMPTS, prompt_count)
    return is_repeated and ignores_prompt and 2 * related_count < photo_count
