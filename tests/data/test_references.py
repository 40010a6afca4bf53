"""Only good answers are references, and a new answer inherits nothing that described an old one."""

import json

import pytest
from chatting import assistant, user

from upweight.data.reading.answer_rows import answer_row, stale_by_name, stale_columns
from upweight.data.reading.dataset import read_dataset, read_each
from upweight.data.records import Answer, Completion, Example
from upweight.settings.data import ReadSettings

READERS = {"grouped": lambda *given: read_dataset(*given).examples, "by row": read_each}


def read(folder, rows, reader=read_each):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return reader(str(path), ReadSettings())


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@pytest.mark.parametrize(
    ("column", "scores", "good"),
    [
        ("rating", [1, 2, 3, 4, 5], [4, 5]),
        ("rating", [4, 5], [4, 5]),
        ("rating", [1, 2], []),
        ("rating", [5, None], [5]),
        ("rating", [-1, 1], [1]),
        ("rating", [-1], []),
        ("stars", [1], []),
        ("thumbs", ["up", "down"], ["up"]),
        ("thumbs", ["down"], []),
        ("thumbs", ["up"], ["up"]),
        ("score", [2, 5, 8, 10], [8, 10]),
        ("score", [10, 45, 70, 95], [70, 95]),
        ("reward", [0.1, 0.4, 0.6], [0.6]),
        ("reward", [-6.5, -4.0, 2.5], [2.5]),
        ("reward", [None], [None]),
    ],
)
def test_a_prompts_only_answer_is_gold_if_it_is_rated_well(tmp_path, reader, column, scores, good):
    rows = [{"prompt": f"q{n}", "completion": str(s), column: s} for n, s in enumerate(scores)]
    gold = [text for example in read(tmp_path, rows, reader) for text in example.gold]
    assert gold == list(map(str, good))


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_ranks_scored_pairs_and_scored_turns_give_only_good_references(tmp_path, reader):
    def gold(rows):
        return [text for example in read(tmp_path, rows, reader) for text in example.gold]

    ranks = [("q", "first", 1), ("q", "second", 2), ("r", "third", 3)]
    assert gold([{"prompt": p, "completion": c, "rank": r} for p, c, r in ranks]) == ["first"]
    pair = {"rejected": "worse", "score_rejected": 1}
    pairs = [{"prompt": f"q{s}", "chosen": f"a{s}", "score_chosen": s, **pair} for s in (2, 9)]
    assert gold(pairs) == ["a9"]
    chats = [{"messages": [user(f"q{s}"), assistant(f"a{s}", rating=s)]} for s in (1, 5)]
    assert gold(chats) == ["a5"]


def test_logged_answers_are_each_compared_with_a_bounded_number_of_others():
    answers = Example("q", [Completion(f"a{n}") for n in range(500)]).answers
    assert max(len(answer.gold) for answer in answers) == 33
    assert all(answer.text in answer.gold for answer in answers)


OLD = {
    **{"helpfulness": 4, "judge_score": 0.5, "judgeReason": "Too curt.", "verbosity": 2},
    **{"politeness": "3", "model": "m1", "model_name": "m1", "latency_ms": 310, "correct": True},
    **{"finish_reason": "stop", "completion_tokens": 9, "user_feedback": "Wrong.", "label": 1},
    "usage": {"prompt_tokens": 3, "completion_tokens": 9},
}
KEPT = {
    **{"truth": 7, "correct_answer": "B", "true_label": "spam", "difficulty_score": 3, "id": 12},
    **{"topic": "sums", "car_model": "T", "business": "shop", "max_points": 4, "a": 3},
    "reward_model": {"style": "rule", "ground_truth": {"score": 2}},
}


def test_a_new_row_keeps_what_describes_the_question():
    columns = OLD | KEPT | {"metadata": {"rating": 2, "language": "en"}}
    row = answer_row(Answer("q", "new", columns), stale=stale_by_name(columns))
    assert row == {"prompt": "q", "completion": "new", "metadata": {"language": "en"}} | KEPT
    assert answer_row(Answer("q", "new", columns)).items() >= OLD.items()


def test_a_column_of_any_name_is_stale_if_it_differs_between_a_prompts_answers(tmp_path):
    rows = [
        {"prompt": f"q{q}", "response": f"a{q}{s}", "stars": s, "arm": s, "sum": q, "id": 9 * q + s}
        for q in range(3)
        for s in (1, 5)
    ]
    assert stale_columns(read(tmp_path, rows)) == {"arm", "response"}
    assert stale_columns(read(tmp_path, rows), "{arm}: {prompt}") == {"response"}


def test_the_column_of_unrated_answers_stays_as_the_truth(tmp_path):
    rows = [{"question": "q", "answer": text} for text in ("4", "four")]
    assert stale_columns(read(tmp_path, rows)) == set()
