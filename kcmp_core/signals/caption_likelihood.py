"""Caption likelihood: the log probability that a model assigns to the published caption.

It needs a model that runs here, or a vLLM server that is the user's own.
"""

from itertools import islice, pairwise
from statistics import fmean

from ..config import Settings
from ..text import WORD, split_words
from ..types.generation import Question
from ..types.photo import View
from .base import Answers, BlindPhoto, Score, Signal
from .caption_recall import build_recall_questions, compute_caption_covariates

PROMPT = "Describe this photo in one short sentence."
_MAX_CAPTIONS = 3
_MIN_WORDS, _MAX_WORDS = 2, 40
_MIN_LOG_PROB = -12.0  # One outlier word must not dominate a photo's score.


def _build_questions(photo: BlindPhoto, settings: Settings) -> list[Question]:
    """Include the recall questions, whose replies identify subjects and legible text."""
    prefix_lists = dict.fromkeys(filter(None, map(_list_prefixes, photo.captions[:_MAX_CAPTIONS])))
    questions = [Question(View(photo.id), PROMPT, openings=prefixes) for prefixes in prefix_lists]
    return [*build_recall_questions(photo, settings), *questions]


def _list_prefixes(caption: str) -> tuple[str, ...]:
    """Cut `caption` after each word, so that every word gets its own probability."""
    text = " ".join(caption.split())
    return tuple(text[: word.end()] for word in islice(WORD.finditer(text), _MAX_WORDS))


def _score_answers(answers: Answers) -> Score | None:
    """Average the words' log probabilities. The first word is skipped: it reflects only style."""
    log_probs, weights = [], []
    for exchange in answers.exchanges:
        if exchange.reply and exchange.reply.likelihoods:
            prefixes = exchange.question.openings
            word_weights = answers.credit.weight_words(prefixes[-1])
            steps = zip(prefixes, exchange.reply.likelihoods, strict=True)
            for (_, before), (prefix, after) in pairwise(steps):
                if weight := word_weights[len(split_words(prefix)) - 1]:
                    log_probs.append(max(after - before, _MIN_LOG_PROB))
                    weights.append(weight)
    if len(log_probs) < _MIN_WORDS:
        return None
    return Score(fmean(log_probs, weights), ease=compute_caption_covariates(answers))


SIGNAL = Signal(
    name="caption_likelihood",
    title="Caption likelihood (open weights)",
    sentence=(
        "How probable the model finds a photo's published caption. This reads its weights, so it "
        "is not evidence from text alone."
    ),
    needs=("captions", "probabilities"),
    questions=_build_questions,
    score=_score_answers,
    weight=5.0,
)
