import csv
import json
from pathlib import Path

import pytest
import tiny
from using import rows

from upweight.commands.demos import sentiment, ticket_data, tickets
from upweight.commands.demos.ticket_checker import score
from upweight.run import Run

TICKET = {"order": "1234", "product": "tent", "request": "repair"}


def test_the_ticket_demo_trains_on_its_spreadsheet_and_ends_with_how_to_chat(
    shell, base, monkeypatch
):
    monkeypatch.setattr(tickets, "MODEL", base)
    monkeypatch.setattr(tickets, "MESSAGES", {"train": 8, "val": 2, "test": 5})
    small = {"max_completion_tokens": 4, "max_prompt_tokens": 16, "dtype": "float32", "steps": 2}
    monkeypatch.setattr(tickets, "SETTINGS", small)
    printed = shell("demo --out 'my demo'")

    with Path("my demo/data/rated.csv").open() as file:
        rated = list(csv.DictReader(file))
    summary, judged = Run.at("my demo").summary, rows("my demo/outputs/after.jsonl")
    assert summary["advantages"]["count"] == len(rated) and summary["prompts"] == 5
    assert not {row["message"] for row in rated} & {row["prompt"] for row in judged}
    assert [row["reward"] for row in judged] == [0] * 5  # The tiny model has no braces.
    assert printed.count("reward 0.00") == 8 and "generated" in printed
    assert summary["verdict"] in printed.partition("unseen prompts, from")[2]
    assert printed.endswith("upweight chat 'my demo'")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (' {"request": "Repair", "order": 1234, "product": "tent"}\n', 1),
        ('{"order": "1234", "product": "tent", "request": "refund"}', 2 / 3),
        ('{"order": 1234}', 1 / 3),
        ('{"order": 1234, "product": "tent", "request": "repair", "mood": "cross"}', 3 / 4),
        (f"Sure! {json.dumps(TICKET)}", 0),
        (str(TICKET), 0),
        ("1234", 0),
        ("", 0),
    ],
)
def test_the_checker_scores_the_fields_of_a_json_object(answer, expected):
    assert score(answer, TICKET) == expected


def test_the_spreadsheet_is_seeded_and_only_right_tickets_get_four_stars_or_more():
    rated, right = list(ticket_data.rated_answers(60)), dict(ticket_data.messages("train", 60))
    assert rated == list(ticket_data.rated_answers(60)) != list(ticket_data.rated_answers(60, 1))
    assert {row["stars"] for row in rated} == {1, 2, 3, 4, 5}
    for row in rated:
        assert (score(row["answer"], right[row["message"]]) == 1) == (row["stars"] >= 4)


def test_the_sentiment_demo_trains_on_its_own_samples_and_is_judged_on_unseen_subjects(
    shell, base, monkeypatch
):
    subjects = {"train": "film plot fun", "val": "long", "test": "short dull"}
    monkeypatch.setattr(sentiment, "_SUBJECTS", subjects)
    monkeypatch.setattr(sentiment, "REWARD", "r.py:nice")
    monkeypatch.setitem(sentiment._SAMPLING, "model", base)
    monkeypatch.setitem(sentiment._SAMPLING, "max_completion_tokens", 4)
    monkeypatch.setitem(sentiment._SAMPLING, "dtype", "float32")
    printed = shell("demo sentiment --out demo")

    logs, judged = rows("demo/data/logs.jsonl"), rows("demo/outputs/after.jsonl")
    assert all(set(row["completion"].split()) <= tiny.VOCABULARY.keys() for row in logs)
    assert not {row["prompt"] for row in logs} & {row["prompt"] for row in judged}
    summary = Run.at("demo").summary
    assert summary["gain"]["mean"] > 0
    assert summary["verdict"] in printed
    assert printed.count("Before: reward ") == printed.count("After: reward ") == 4


def test_no_subject_product_or_wording_is_in_two_splits():
    subjects = " ".join(sentiment._SUBJECTS.values()).split()
    assert len(subjects) == len(set(subjects))
    requests = [some for split in ticket_data.REQUESTS.values() for some in split.values()]
    names = [text.split() for text in ticket_data.PRODUCTS.values()]
    listed = [one for some in (*requests, *names, *ticket_data.COMPLAINTS.values()) for one in some]
    assert len(listed) == len(set(listed))
