"""Cued recall: begin a model's reply with part of the caption, and compare what it writes next.

The questions hold the caption. `audit/execution/served_model.py` decides who may be sent them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from ..config import Settings
from ..lexicon.vocabulary import is_everyday_stem
from ..text import WORD, split_words, stem_word, stems
from ..types.generation import Question, Reply, Sampling
from ..types.photo import View
from .base import Answers, BlindPhoto, Score, Signal
from .caption_recall import build_recall_questions, compute_caption_covariates
from .credit.rules import Credit
from .credit.terms import detect_caption_languages, find_term_indexes

PROMPT = "Write a caption for this photo."
MAX_QUERIES = 16  # For one photo.
_MAX_CAPTIONS, _MAX_WORDS = 3, 48
_SAMPLING = Sampling(max_tokens=4)  # A longer continuation has almost always left the caption.


@dataclass(frozen=True, slots=True)
class _Word:
    """A word of a caption."""

    stem: str
    prefill: str  # The caption before it, without the space, which belongs to the word's token.
    is_everyday: bool
    is_testable: bool  # It is neither the first word nor a possible end of a name or a term.


def _split_caption(caption: str) -> list[_Word]:
    """Return a word for each of `split_words(caption)`, up to the limit."""
    text = " ".join(caption.split())
    languages, term_indexes = detect_caption_languages(caption), find_term_indexes(caption)
    matches = islice(WORD.finditer(text), _MAX_WORDS)
    # Normalization can split a match, as it does "½".
    tokens = [(token, match) for match in matches for token in split_words(match[0])]
    return [
        _Word(
            stem=stem_word(token),
            prefill=text[: match.start()].rstrip(),
            is_everyday=not token.isdigit() and is_everyday_stem(stem_word(token), languages),
            is_testable=index > 0 and index not in term_indexes,
        )
        for index, (token, match) in enumerate(tokens)
    ]


def _build_questions(photo: BlindPhoto, settings: Settings) -> list[Question]:
    """Include the recall questions, whose replies identify subjects and legible text."""
    words = (word for caption in photo.captions[:_MAX_CAPTIONS] for word in _split_caption(caption))
    prefills = list(
        dict.fromkeys(w.prefill for w in words if w.is_testable and w.is_everyday and w.prefill)
    )
    count = min(MAX_QUERIES, len(prefills))
    selected = (prefills[index * len(prefills) // count] for index in range(count))
    questions = [Question(View(photo.id), PROMPT, _SAMPLING, prefill=text) for text in selected]
    return [*build_recall_questions(photo, settings), *questions] if questions else []


def _iter_hits(words: Sequence[_Word], replies: Mapping[str, Reply]) -> Iterator[tuple[int, bool]]:
    """Yield the index of each of `words` that `replies` predict, and whether they are right.

    While a greedy continuation equals the caption, its next word is the one that a prefill at that
    position would give. So one reply covers a run of words, up to its first mistake.
    """
    continuation: list[str] = []
    for index, word in enumerate(words):
        if reply := replies.get(word.prefill):
            generated = stems(reply.text)
            # The token limit may have cut the last word. A reply that ended predicts no word.
            continuation = (
                (generated[:-1] or generated or [""]) if reply.truncated else [*generated, ""]
            )
        if continuation:
            is_hit = continuation[0] == word.stem
            continuation = continuation[1:] if is_hit else []
            yield index, is_hit


def _weight_words(words: Sequence[_Word], caption: str, credit: Credit) -> list[float]:
    """A house style's word may follow another name in each caption, so its unigram counts too."""
    return [
        min(weight, 1 - credit.shared_fractions.get(word.stem, 0))
        for word, weight in zip(words, credit.weight_words(caption), strict=False)
    ]


def _score_answers(answers: Answers) -> Score | None:
    """Return the fraction of words that the model predicts, weighted by their credit."""
    replies = {
        exchange.question.prefill: reply
        for exchange in answers.exchanges
        if exchange.question.prefill
        and (reply := exchange.reply)
        and not (reply.failure or reply.refused)
    }
    hits, weights = [], []
    for caption in dict.fromkeys(answers.photo.captions[:_MAX_CAPTIONS]):
        words = _split_caption(caption)
        word_weights = _weight_words(words, caption, answers.credit)
        for index, is_hit in _iter_hits(words[: len(word_weights)], replies):
            hits.append(is_hit)
            weights.append(word_weights[index])
    if not any(weights):
        return None
    covariates = compute_caption_covariates(answers)
    return Score(fmean(hits, weights), ease=covariates, sample_size=sum(weights))


SIGNAL = Signal(
    name="cued_recall",
    title="Cued recall",
    sentence="How often the model writes a caption's next word when its reply is begun for it.",
    needs=("captions", "prefill"),
    questions=_build_questions,
    score=_score_answers,
    weight=2.0,
)
