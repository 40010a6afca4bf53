import pytest

from upweight.errors import UserError
from upweight.judges.rubrics import rubric_text
from upweight.judges.scale_check import require_clear_scale


@pytest.mark.parametrize(
    "rubric",
    [
        "Hand out 1 to 5 smileys.",
        "Give it from 1 to 5 thumbs up.",
        "Rate it one to five.",
        "Use a five-point scale.",
        "Award up to 10 points.",
        "Score: x/10",
        "How kind is it? 1 is rude and 7 is lovely.",
        "Give 5 if it is right.",
        "Score 1-3 for poor and 4-10 for fair.",
        "1 - 3: poor\n4 - 7: fair\n8 - 10: good",
        "1 bad: no\n3 fair: so so\n5 better than any other answer: yes",
        "Check these.\n1: facts\n2: tone\nThen rate it from 1 to 10.",
        "Bewerte die Antwort von 1 bis 5.",
        "请给回答打1到5分。",
        "Say -1 when it is wrong.",
        "Rate it from 1 (best) to 6 (worst).",
        "1 excellent: a\n5 useless: b",
        "Rate it from 0 to 10. Lower is better.",
    ],
)
def test_a_scale_that_may_be_misread_is_refused(rubric):
    with pytest.raises(UserError, match="rubric of judge"):
        require_clear_scale(rubric, "judge", higher_is_better=True)


@pytest.mark.parametrize(
    "rubric",
    [
        "quality",
        "ares",
        "Be kind.",
        "Give 1 if it has 3 to 5 short sentences, and 0 if not.",
        "Score 1 if it is under 50 words.",
        "It should take from 2 to 30 minutes.\n1. Check: a\n2. Check: b",
        "Rate whether it covers steps 1-3.",
        "Rate whether it names 3 colours and gives two reasons.",
        "Rate whether it is right about 1989 and GPT4.",
        "Hand out 1 to 5 smileys. Use a scale from 1 to 5.",
        "It should count from 1 to 3. Use a scale from 0 to 1.",
        "It has 2 to 9 lines.\n1 useless: wrong.\n3 fair: right.\n5 great: settles it.",
    ],
)
def test_other_numbers_are_no_scale(rubric):
    require_clear_scale(rubric_text(rubric), "judge", higher_is_better=True)


def test_a_penalty_may_give_the_worst_its_highest_score():
    require_clear_scale("Rate it from 0 (none) to 5 (worst).", "j", higher_is_better=False)
