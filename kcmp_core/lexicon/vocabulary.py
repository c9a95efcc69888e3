"""Language identification and everyday vocabulary, from the word lists of wordfreq."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache

from ..text import WORD, normalize_case, split_words, stem_word

DEFAULT_LANGUAGE = "en"
# On the Zipf scale, 4 is ten occurrences per million words: "ferry" has it, and "sushi" does not.
_MIN_EVERYDAY_ZIPF = 4
_MIN_FREQUENT_ZIPF = 6
_UNSPACED_LANGUAGES = ("ja", "zh")
_MIN_DEFAULT_COVERAGE = 0.7  # From this fraction of English words on, no other list is loaded.
_MIN_COVERAGE = 0.4
_MIN_LANGUAGE_WORDS = 3
_MIN_FUNCTION_WORD_ZIPF = 5.5  # A phrase has such a word, and a borrowed name does not.
_MIN_ROOT_SYLLABLES = 2  # Most names begin with a syllable that is also a word.


@lru_cache(maxsize=2**14)
def detect_language(text: str) -> str | None:
    """Return the code of the language whose everyday words best cover `text`, if any does."""
    # Capitalized words are left out: "dusk over Ponte Vecchio" is not Italian.
    tokens = [
        t for i, t in enumerate(WORD.findall(text)) if not (t.isdigit() or (i and t.istitle()))
    ]
    words = [_fold_word(normalize_case(token)) for token in tokens]

    def list_frequencies(language: str) -> list[float]:
        return list(filter(None, map(_load_frequencies(language).get, words)))

    if words and len(list_frequencies(DEFAULT_LANGUAGE)) >= _MIN_DEFAULT_COVERAGE * len(words):
        return DEFAULT_LANGUAGE
    if sum("가" <= word[0] <= "힣" for word in words) > len(words) / 2:
        return "ko"  # Its list has morphemes, and a written word has several.
    if len(words) < _MIN_LANGUAGE_WORDS:
        return None
    best = max((DEFAULT_LANGUAGE, *_list_word_files()), key=lambda c: sum(list_frequencies(c)))
    frequencies = list_frequencies(best)
    is_covered = len(frequencies) >= _MIN_COVERAGE * len(words)
    return best if is_covered and max(frequencies) >= _MIN_FUNCTION_WORD_ZIPF else None


def count_languages(texts: Iterable[str]) -> Counter[str]:
    """Count `texts` by detected language, leaving out those with none."""
    return Counter(filter(None, map(detect_language, texts)))


def is_everyday_stem(stem: str, languages: Iterable[str]) -> bool:
    """Return whether `stem` belongs to an everyday word of one of `languages`."""
    word = _fold_word(stem)
    return any(
        word in _load_stems(language) or (language == "ko" and _has_everyday_root(word))
        for language in languages
    )


def is_frequent_word(word: str, languages: Iterable[str]) -> bool:
    """Return whether `word` is among the hundred or so most frequent of one of `languages`."""
    frequencies = (_load_frequencies(language).get(_fold_word(word), 0) for language in languages)
    return any(frequency >= _MIN_FREQUENT_ZIPF for frequency in frequencies)


def _has_everyday_root(word: str) -> bool:
    """The Korean list has morphemes, and a written word joins a root to its particle."""
    frequencies = _load_frequencies("ko")
    return any(
        word[:end] in frequencies and frequencies.get(word[end:], 0) >= _MIN_FUNCTION_WORD_ZIPF
        for end in range(_MIN_ROOT_SYLLABLES, len(word))
    )


@lru_cache(maxsize=2**16)
def _fold_word(word: str) -> str:
    """Normalize `word` as wordfreq does: case folding, and no vowel points in Arabic or Hebrew."""
    if unicodedata.bidirectional(word[:1] or " ") in ("R", "AL"):
        word = "".join(letter for letter in word if not unicodedata.combining(letter))
    return word.casefold()


@cache
def _list_word_files() -> dict[str, str]:
    import wordfreq  # Slow to import.

    return dict(sorted(wordfreq.available_languages("small").items()))


@cache
def _load_frequencies(language: str) -> dict[str, float]:
    """Return the Zipf frequency of each everyday word of `language`, as `split_words` has it."""
    import wordfreq

    # Bucket i holds the words whose frequency is 10 ** (-i / 100).
    buckets = wordfreq.read_cBpack(_list_word_files()[language])
    frequencies: dict[str, float] = {}
    for index, words in enumerate(buckets[: 100 * (9 - _MIN_EVERYDAY_ZIPF) + 1]):
        for word in split_words(" ".join(words)) if language in _UNSPACED_LANGUAGES else words:
            frequencies.setdefault(word, 9 - index / 100)
    return frequencies


@cache
def _load_stems(language: str) -> frozenset[str]:
    return frozenset(map(stem_word, _load_frequencies(language)))
