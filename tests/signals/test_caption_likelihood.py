from itertools import accumulate

import pytest

from kcmp_core.config import Settings
from kcmp_core.signals.base import BlindPhoto
from kcmp_core.signals.questions import build_photo_questions
from kcmp_core.signals.scoring import score_photos
from kcmp_core.types.generation import Exchange, Reply
from kcmp_core.types.photo import Photo
from kcmp_core.types.scores import PhotoRecord

SETTINGS = Settings(signals=("caption_likelihood",))


def score_caption(caption, log_probs, reply_text="A boat.", reference=None):
    """Score `caption` for a target and a reference with these log probabilities of its words."""
    questions = build_photo_questions(BlindPhoto("p", (caption,)), SETTINGS, open_weights=True)

    def answer_questions(row):
        likelihoods = Reply(likelihoods=tuple(accumulate(row)))
        return tuple(
            Exchange(q, likelihoods if q.openings else Reply(reply_text)) for q in questions
        )

    record = PhotoRecord(
        Photo("p", "", "", 9, 9, captions=(caption,)),
        target=answer_questions(log_probs),
        reference=answer_questions(reference) if reference else (),
    )
    records = [record]
    return next(score_photos(records.copy, SETTINGS)).scores.get("caption_likelihood")


def test_caption_likelihood_questions_require_open_weights():
    photo = BlindPhoto("p", ("A ferry at dusk",))
    assert not any(q.openings for q in build_photo_questions(photo, Settings()))
    [openings] = [q.openings for q in build_photo_questions(photo, Settings(), True) if q.openings]
    assert openings == ("A", "A ferry", "A ferry at", "A ferry at dusk")


def test_caption_likelihood_score_is_mean_after_first_word():
    assert score_caption("Ferry at the dawn", [-9, -1, -2, -6]) == -3


def test_caption_likelihood_rare_word_is_ignored():
    known, unknown = ([-1, -2, -2, -2, -2, name] for name in (0, -11))
    caption = "A ferry at the old lofoten"
    assert score_caption(caption, known) == score_caption(caption, unknown) == -2


def test_caption_likelihood_legible_caption_has_no_score():
    caption, log_probs = "the fish is on a plate", [0] * 6
    assert score_caption(caption, log_probs) == 0
    assert score_caption(caption, log_probs, reply_text=f'A sign that reads "{caption}".') is None


@pytest.mark.parametrize("term", ["Golden Gate", "silver oak", "star of winter"])
def test_caption_likelihood_term_that_only_the_target_knows_is_ignored(term):
    caption, length = f"A ferry at the {term}", len(term.split()) - 1
    known, unknown = ([-2] * 5 + [log_prob] * length for log_prob in (0, -8))
    for reference in (None, unknown):
        scores = [score_caption(caption, row, reference=reference) for row in (known, unknown)]
        assert scores == [-2, -2]


def test_caption_likelihood_term_that_the_reference_expects_is_scored():
    caption, log_probs = "A ferry at the old bridge", [-2] * 5 + [0]
    assert score_caption(caption, log_probs, reference=[-2] * 6) == pytest.approx(-8 / 5)
