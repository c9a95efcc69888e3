"""Find the words of a caption that may complete a name or a term.

A model that knows "Golden Gate" or "bird of paradise" completes it without having the caption.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from ...lexicon.vocabulary import DEFAULT_LANGUAGE, detect_language, is_frequent_word
from ...text import WORD, split_words
from ...types.generation import Exchange
from ..ngrams import FUNCTION_WORDS, Ngram, extract_stems

_ARTICLES = ("a", "an", "the")
_TERM_PATTERNS = (("content", "content"), ("content", "function", "content"))
_MIN_PLAUSIBLE_LOG_PROB = math.log(0.05)

type _WordClass = Literal["content", "function", "article"]


def detect_caption_languages(caption: str) -> set[str]:
    """Return English and the language of `caption`."""
    return {DEFAULT_LANGUAGE, detect_language(caption) or DEFAULT_LANGUAGE}


@lru_cache(maxsize=2**12)
def find_term_indexes(caption: str) -> frozenset[int]:
    """Return the indexes in `split_words(caption)` of the words that may complete a term."""
    languages = detect_caption_languages(caption)
    classes = tuple(
        _classify_word(token, spelling, languages)
        for spelling in WORD.findall(caption)
        for token in split_words(spelling)
    )
    return frozenset(
        index
        for start in range(len(classes))
        for pattern in _TERM_PATTERNS
        if classes[start : start + len(pattern)] == pattern
        for index in range(start + 1, start + len(pattern))
    )


def find_plausible_prefixes(reference: Iterable[Exchange]) -> set[Ngram]:
    """Return the caption prefixes whose last word the `reference` finds probable, as stems."""
    prefixes = set()
    for exchange in reference:
        if exchange.reply and exchange.reply.likelihoods:
            steps = zip(exchange.question.openings, exchange.reply.likelihoods, strict=True)
            for (_, before), (prefix, after) in pairwise(steps):
                if after - before >= _MIN_PLAUSIBLE_LOG_PROB:
                    prefixes.add(extract_stems(prefix))
    return prefixes


def _classify_word(token: str, spelling: str, languages: Iterable[str]) -> _WordClass:
    if token in _ARTICLES:
        return "article"
    # A capital in `spelling` makes a content word of the "New" in "New York".
    is_frequent = not spelling[0].isupper() and is_frequent_word(token, languages)
    return "function" if is_frequent or token in FUNCTION_WORDS else "content"
