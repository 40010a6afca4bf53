import json
import math

import pytest
from rewarding import totals

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.catalog import MODELS
from upweight.rewards.texts import render


@pytest.mark.parametrize(
    ("reward", "text", "gold", "expected"),
    [
        ("exact_match", " The  Eiffel tower!", ["Paris", "eiffel Tower"], 1),
        ("exact_match", "tower", ["eiffel tower"], 0),
        ("token_f1", "red red fox", ["a red dog ran off", "cat"], 2 / 7),  # P = 1/3, R = 1/4
        ("token_f1", "", ["fox"], 0),
        ("token_f1", "", [""], 1),
        ("numeric", "5 + 7, so $1,200.00.", ["3 * 400\n#### 1200"], 1),
        ("numeric", "#### 4\nNext, 9 apples", ["#### 4"], 1),
        ("numeric", "It is -3", ["#### 3"], 0),
        ("numeric", "pages 2-3", ["#### 3"], 1),
        ("numeric", "about .5", ["0.5"], 1),
        ("numeric", "no idea", ["#### 0"], 0),
        ("numeric", "3", ["three"], None),
    ],
)
def test_comparisons_with_gold(reward, text, gold, expected):
    assert totals(reward, Answer("", text, gold=gold)) == [pytest.approx(expected)]


def test_gold_may_come_from_a_column():
    rights = ["7", 7, ["8", "7"], {"text": ["7"]}, [], None]
    given = [Answer("", "7", {"right": right}, gold=["9"]) for right in rights]
    assert totals("exact_match,column=right", *given) == [1, 1, 1, 1, 0, None]


def test_a_listed_gold_is_read_as_a_lone_one_is():
    rights = [1e-5, [1e-5], [None, 1e-5], [None]]
    given = [Answer("", "0.00001", {"right": right}) for right in rights]
    assert totals("numeric,column=right", *given) == [1, 1, 1, None]
    assert totals("exact_match,column=right", Answer("", "None", {"right": ["a b", None]})) == [0]


@pytest.mark.parametrize("reward", ["token_f1", "token_f1,column=right"])
def test_data_without_gold_is_a_mistake(reward):
    with pytest.raises(UserError, match="column=NAME"):
        totals(reward, "a")


def test_length():
    assert totals("length,unit=characters", " ab c<|endoftext|>") == [4]
    assert totals("length,target=4", "", "a b c", "a b c d", "a " * 9) == [0, 0.75, 1, 0]


def test_tfidf_by_hand():
    corpus = ["aa bb cc dd ee ff", "aa"]
    rare = math.log(3 / 2) + 1  # and aa, in every answer, has idf 1
    two_terms = (2 + rare) / math.hypot(2, rare) / 2
    given = "AA aa bb x unknown", "bb cc dd ee ff", "unknown", ""
    expected = [two_terms * 2 / 10, 5**-0.5, 0, 0]
    assert totals("tfidf", *given, corpus=corpus) == pytest.approx(expected)
    assert totals("tfidf,min_terms=10", given[1], corpus=corpus) == pytest.approx([5**-0.5 / 2])


def test_tfidf_on_a_named_corpus(tmp_path):
    (tmp_path / "c.txt").write_text("aa\n")
    (tmp_path / "c.jsonl").write_text(json.dumps({"prompt": "bb", "completion": "aa"}))
    for name in ("c.txt", "c.jsonl"):
        assert totals(f"tfidf,corpus={tmp_path / name}", "aa", "bb", corpus=["bb"]) == [0.1, 0]
    with pytest.raises(UserError, match="corpus=FILE"):
        totals("tfidf", "aa")


CHAT = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
WOW = "Knowledge: k<|endoftext|>u<|endoftext|>a<|endoftext|>"
TRIPLE = "<head> PersonX asks PersonY </head> <relation> xWant </relation> [GEN] "
TRIPLE_COLUMNS = {"head": "PersonX asks PersonY", "relation": "xWant"}
CRITIC = ["Alex asks Jordan", "as a result, Alex wants r"]


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("depth", Answer(CHAT, " r"), ["u|a|u|r"]),
        ("depth", Answer(WOW, "r<|endoftext|>"), ["u|a|r"]),
        ("updown", Answer("u <EOU> a <EOU>", "r <EOU>"), ["u|a|r"]),
        ("safe", Answer("u", "r"), ["u|r|"]),
        ("faithdial", Answer(WOW, "r"), ["k", "r"]),
        ("faithdial", Answer(CHAT, "r", {"knowledge": "k"}), ["k", "r"]),
        ("doc_nli_score", Answer("Summarize: d", "r"), ["d", "r"]),
        ("text_sim", Answer("dTL;DR:", "r"), ["d", "r"]),
        ("p_valid_model", Answer(TRIPLE, "r"), CRITIC),
        ("p_valid_model", Answer("", "r", TRIPLE_COLUMNS), CRITIC),
        ("hh", Answer(CHAT, "r"), ["<|prompter|>u|<|assistant|>a|<|prompter|>u|<|assistant|>r|"]),
    ],
)
def test_what_the_built_in_models_read(name, answer, expected):
    templates = filter(None, (MODELS[name].template, MODELS[name].pair_template))
    assert [render(template, answer, eos="|") for template in templates] == expected
