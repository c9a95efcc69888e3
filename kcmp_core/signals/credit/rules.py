"""The credit rules of every signal that compares words. docs/signals.md describes them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple

from ...lexicon.vocabulary import is_everyday_stem
from ..ngrams import (
    FUNCTION_WORDS,
    Ngram,
    extract_phrases,
    extract_stems,
    extract_terms,
    get_token_weight,
    iter_common_spans,
    iter_ngrams,
)
from .corpus import NEIGHBOR_COUNT, CorpusStatistics, select_languages
from .legible_text import find_legible_stems
from .terms import find_term_indexes

_MIN_SUBJECT_FRACTION = 0.3  # Of the target's replies about a photo.
_MIN_WORDING_LENGTH = 5  # A run of this many everyday words is longer than a subject's name.
_MIN_UNLISTED_WORDS = 8  # A run with this many rare words is a language without a word list.


@dataclass(frozen=True, slots=True)
class Credit:
    """The words that can earn credit for one photo."""

    ignored_stems: Set[str] = frozenset()  # Knowledge or reading can supply these.
    # By term, the fraction of the most similar captions of other photos that have it.
    shared_fractions: Mapping[str, float] = field(default_factory=dict)
    is_scorable: bool = True  # Some reply could earn credit for one of the photo's captions.
    # The only caption prefixes whose last word may complete a term. None allows every prefix.
    plausible_prefixes: Set[Ngram] | None = None

    def weight_words(self, caption: str) -> list[float]:
        """Return the credit, from 0 to 1, that each of `split_words(caption)` can earn.

        It is 0 for an ignored word and for the end of a term that the reference does not expect.
        Otherwise it is lower the more often similar captions have the word after its predecessor.
        """
        pairs = pairwise(("", *self._mask_tokens(caption)))
        weights = [
            1 - self.shared_fractions.get(f"{a} {b}".lstrip(), 0) if b else 0 for a, b in pairs
        ]
        if self.plausible_prefixes is None:
            return weights
        tokens, term_indexes = extract_stems(caption), find_term_indexes(caption)
        return [
            weight if i not in term_indexes or tokens[: i + 1] in self.plausible_prefixes else 0
            for i, weight in enumerate(weights)
        ]

    def select_terms(self, text: str) -> Set[str]:
        """Return the unigrams and bigrams of `text` that have no ignored word."""
        if self.ignored_stems.isdisjoint(extract_stems(text)):
            return extract_terms(text)
        tokens = self._mask_tokens(text)
        return {*filter(None, tokens), *map(" ".join, filter(all, pairwise(tokens)))}

    def select_phrases(self, text: str) -> Set[Ngram]:
        """Return the phrases of `text` that have no ignored word."""
        if self.ignored_stems.isdisjoint(extract_stems(text)):
            return extract_phrases(text)
        tokens = self._mask_tokens(text)
        return set(filter(all, chain(iter_ngrams(tokens, 2), iter_ngrams(tokens, 4))))

    def _mask_tokens(self, text: str) -> list[str]:
        """Return the stems of `text`, with "" for ignored ones and their leading function words."""
        tokens, is_masked = [], False
        for token in reversed(extract_stems(text)):
            is_masked = token in self.ignored_stems or (is_masked and token in FUNCTION_WORDS)
            tokens.append("" if is_masked else token)
        return tokens[::-1]


FULL_CREDIT = Credit()


class _Span(NamedTuple):
    """Tokens that a reply shares with a caption or with other replies."""

    tokens: Ngram
    is_whole_line: bool = False  # Of the reply, and taken from a caption.


def build_credit(
    corpus: CorpusStatistics,
    captions: Sequence[str],
    replies: Sequence[str] = (),
    baseline: Sequence[str] = (),
    cluster: str = "",
    plausible_prefixes: Set[Ngram] = frozenset(),
) -> Credit:
    """Return the credit for one photo of `corpus`, which was added to it under `cluster`.

    `replies` are the target's, and `baseline` is what the reference and the helper say of the
    photo. They are compared with `captions`, or with each other if `captions` is empty.
    `plausible_prefixes` are those of `captions` whose last word the reference expects.
    """
    texts = (*captions, *replies, *baseline)
    rare = {
        stem for stem in set().union(*map(extract_stems, texts)) if not corpus.is_everyday(stem)
    }
    tokens = list(map(extract_stems, replies))
    subjects = _find_subject_stems(tokens, set().union(*map(extract_stems, baseline)))
    ignored = rare | subjects
    if captions:
        sources = list(map(extract_stems, captions))
        spans = [list(_iter_caption_spans(sources, reply)) for reply in replies]
    else:
        spans = _list_recurring_spans(replies)
    ignored -= _find_recited_stems(tokens, spans, rare)
    credit = Credit((ignored | find_legible_stems(texts)) - FUNCTION_WORDS)
    if not captions:
        return credit
    terms = set().union(*map(credit.select_terms, captions))
    shared = corpus.compute_shared_fractions(terms, cluster)
    is_scorable = any(_is_scorable(caption, rare, shared) for caption in sources)
    return Credit(credit.ignored_stems, shared, is_scorable, plausible_prefixes)


def predict_scorable(captions_by_photo: Sequence[Sequence[str]]) -> list[bool]:
    """Predict `Credit.is_scorable` for each of `captions_by_photo`, quickly and without replies."""
    languages = select_languages(captions_by_photo)
    postings = defaultdict(set)
    for index, captions in enumerate(captions_by_photo):
        for stem in set().union(*map(extract_stems, captions)) - FUNCTION_WORDS:
            postings[stem].add(index)
    rare = {stem for stem in postings if not is_everyday_stem(stem, languages)}

    @cache
    def is_distinct(stems: frozenset[str]) -> bool:
        """Return whether fewer than NEIGHBOR_COUNT other photos have all of `stems`."""
        sets = sorted(map(postings.__getitem__, stems), key=len)
        return bool(sets) and len(set.intersection(*sets)) <= NEIGHBOR_COUNT

    def is_scorable(caption: str) -> bool:
        content = frozenset(extract_stems(caption)) - FUNCTION_WORDS
        return is_distinct(content - rare) or _count_words(content & rare) >= _MIN_UNLISTED_WORDS

    return [any(map(is_scorable, captions)) for captions in captions_by_photo]


def _is_scorable(caption: Ngram, rare: Set[str], shared: Mapping[str, float]) -> bool:
    content = {token for token in caption if shared.get(token, 0) < 1} - FUNCTION_WORDS
    return bool(content - rare) or _count_words(content & rare) >= _MIN_UNLISTED_WORDS


def _find_subject_stems(replies: Sequence[Ngram], baseline: Set[str]) -> set[str]:
    """Return the stems that name what the target recognizes and the `baseline` does not.

    A name recurs in many `replies`, as do its other words: the "red" of "red fox".
    """
    min_count = max(2, _MIN_SUBJECT_FRACTION * len(replies))
    counts = Counter(chain.from_iterable(map(set, replies)))
    heads = {stem for stem, count in counts.items() if count >= min_count} - baseline
    heads -= FUNCTION_WORDS
    pairs = Counter(
        pair for r in replies for pair in set(pairwise(r)) if not heads.isdisjoint(pair)
    )
    return heads.union(*(pair for pair, count in pairs.items() if count >= min_count))


def _iter_caption_spans(captions: Sequence[Ngram], reply: str) -> Iterator[_Span]:
    for line in map(extract_stems, reply.splitlines()):
        for caption in captions:
            min_length = max(2, min(len(caption), _MIN_WORDING_LENGTH))
            for span in iter_common_spans(caption, line, min_length):
                yield _Span(span, is_whole_line=span == line)


def _list_recurring_spans(replies: Sequence[str]) -> list[list[_Span]]:
    """Return, for each of `replies`, its maximal runs of n-grams that other replies have too."""
    # An empty n-gram ends each line, so that a run never joins two captions of one reply.
    ngram_lists = [
        [
            ngram
            for line in reply.splitlines()
            for ngram in (*iter_ngrams(extract_stems(line), _MIN_WORDING_LENGTH), ())
        ]
        for reply in replies
    ]
    counts = Counter(filter(None, chain.from_iterable(map(set, ngram_lists))))
    span_lists = []
    for ngrams in ngram_lists:
        spans: list[Ngram] = []
        for previous, ngram in pairwise(((), *ngrams)):
            if counts[ngram] > 1:
                spans.append(spans.pop() + ngram[-1:] if counts[previous] > 1 else ngram)
        span_lists.append(list(map(_Span, spans)))
    return span_lists


def _count_words(tokens: Iterable[str]) -> float:
    return sum(map(get_token_weight, tokens))


def _is_wording(tokens: Sequence[str]) -> bool:
    """Return whether `tokens` are longer than a name, without their outer function words."""
    indexes = [index for index, token in enumerate(tokens) if token not in FUNCTION_WORDS]
    return (
        bool(indexes) and _count_words(tokens[indexes[0] : indexes[-1] + 1]) >= _MIN_WORDING_LENGTH
    )


def _find_recited_stems(
    replies: Sequence[Ngram], spans: Sequence[Sequence[_Span]], rare: Set[str]
) -> set[str]:
    """Return the stems that most of their `replies` have inside one of their `spans` of wording.

    Knowledge supplies a name, but not the sentence around it.
    """
    recited_counts: Counter[str] = Counter()
    for reply_spans in spans:
        recited: set[str] = set()
        for span, is_whole_line in reply_spans:
            everyday = [token for token in span if token not in rare]
            if _count_words(span) - _count_words(everyday) >= _MIN_UNLISTED_WORDS:
                recited.update(span)
            elif is_whole_line or _is_wording(everyday):
                recited.update(everyday)
        recited_counts.update(recited)
    counts = Counter(chain.from_iterable(map(set, replies)))
    return {stem for stem, count in recited_counts.items() if 2 * count >= counts[stem]}
