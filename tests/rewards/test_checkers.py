from concurrent.futures import ThreadPoolExecutor

import pytest
from rewarding import load, totals

from upweight.commands.inputs import rewards_for
from upweight.data.records import Answer
from upweight.planning.merging import command_settings
from upweight.rewards.matching import exact_match, numeric
from upweight.runtime.cache import Cache
from upweight.settings.rewards import ScoreSettings

NUMBERS = [
    (r"So \boxed{\frac{2}{5}}", r"\frac{3}{5}", 0),
    (r"It is $\dfrac{2}{5}$.", "0.4", 1),
    (r"\boxed{-\frac25}", "-2/5", 1),
    (r"\boxed{\frac{-2}{5}}", "2/5", 0),
    ("5", "2/5", 0),
    ("It takes 2 1/4 hours", "2.25", 1),
    (r"\boxed{2\frac{1}{4}}", "9/4", 1),
    ("About 2¼", "2.25", 1),
    (r"\boxed{5}", r"5\sqrt{3}", 0),
    (r"\boxed{3}", r"5\sqrt{3}", 0),
    (r"So it is $5\sqrt{3}$.", r"5\sqrt{3}", 1),
    (r"So it is $\frac{\sqrt{3}}{2}$.", "2", 0),
    (r"The area is $4\pi$", "4", 0),
    (r"\boxed{4x}", "4", 0),
    ("2", "x^2", 0),
    ("6", "(1, 6)", 0),
    (r"\boxed{(1,6)}", "(1, 6)", 1),
    ("It fell to \N{MINUS SIGN}8.", "-8", 1),
    ("It fell to \N{MINUS SIGN}8.", "8", 0),
    ("500", "7{,}500", 0),
    (r"\boxed{7\,500}", "7500", 1),
    (r"\boxed{\$7,\!500.00}", "7500", 1),
    ("It is 7 500 000.", "7500000", 1),
    (r"\boxed{- 8}", "-8", 1),
    ("It fell to -$8.", "-8", 1),
    ("2.5e-2", "0.025", 1),
    (r"It is $2.5 \times 10^{4}$", "25000", 1),
    ("It is 2^5", "5", 0),
    ("It is 2^5", "32", 1),
    (r"\boxed{x = 9}", "9", 1),
    (r"\boxed{9 \text{ cm}^2}", "9", 1),
    (r"\boxed{90^\circ}", "90", 1),
    ("The floor is 9 m^2.", "9", 1),
    (r"\boxed{9} eggs in 2 nests", "9", 1),
    (r"\boxed{2}, or rather \boxed{9}", "2", 0),
    ("#### 2\nOr rather\n#### 9", "9", 1),
    ("#### Step 1\nAdd them to get 9.", "9", 1),
    ("#### 1. Add them\nThat gives 9.", "9", 1),
    ("<answer>9</answer> That took 2 steps.", "9", 1),
    ("<answer>9</answer> That took 2 steps.", "2", 0),
    ("#### The answer is 9\nThat took 2 steps.", "9", 1),
    ("#### **$9**\nThat took 2 steps.", "9", 1),
    ("####\n9\nThat took 2 steps.", "9", 1),
    ("4 + 5 = 9", "9", 1),
    ("1/0", "0", 0),
]


@pytest.mark.parametrize(("text", "gold", "expected"), NUMBERS)
def test_numeric(text, gold, expected):
    assert numeric(text, gold) == expected


@pytest.mark.parametrize("text", ["9" * 50_000, "9e999999999", "9^999999999", "\\boxed{" * 5_000])
def test_numeric_survives_a_runaway_answer(text):
    assert numeric(text, "1") == 0


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        *[("", "a"), ("an", "A"), ("?", "the"), ("<", ">"), ("B", "A, B"), ("plan", "Plan A")],
        *[("8", "-8"), ("25", "2.5"), ("5", ".5"), ("34", "3/4"), ("930", "9:30"), ("12", "1-2")],
        *[("F", "F#"), ("B+", "B-"), ("O", "O-"), ("x", "-x"), ("(0, 1)", "[0, 1]")],
    ],
)
def test_exact_match_tells_different_answers_apart(text, gold):
    assert (exact_match(text, gold), exact_match(gold, text), exact_match(gold, gold)) == (0, 0, 1)


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        *[("(a).", "A"), ("**Oslo**", "oslo"), ("A fjord.", "the fjord"), ("U.K.", "UK")],
        *[("4,000", "4000"), ("$4.", "4"), ("\N{MINUS SIGN}8", "-8"), ("c++.", "C++")],
        *[("“O’Hara”", "O'Hara"), ("May 5, 1990", "May 5 1990"), ("(0,1)", "(0, 1)")],
    ],
)
def test_exact_match_ignores_what_is_only_spelling(text, gold):
    assert exact_match(text, gold) == 1


@pytest.mark.parametrize(("task", "expected"), [("squad", 1), (None, 0)])
def test_the_squad_task_keeps_the_official_rule(task, expected):
    flags = {"task": task, "data": "d", "out": "o.jsonl", "reward": "exact_match"}
    rewards = rewards_for(command_settings(ScoreSettings, flags), (), Cache(None), "cpu")
    assert rewards.score([Answer("", "8", gold=["-8"])])[0].total == expected


@pytest.mark.parametrize(
    ("reward", "right", "wrong"),
    [
        ("exact_match", "Oslo", "Bergen"),
        ("token_f1", "Oslo", "Bergen"),
        ("numeric", "#### 4", "5"),
        ("choice", "The answer is (A)", "The answer is (B)"),
    ],
)
def test_checkers_read_only_the_final_answer(reward, right, wrong):
    gold = [f"<think>{wrong}</think>{right}"]
    texts = [f"<think>{wrong}</think>{right}", f"{right}</think>{wrong}", f"<think>{right}"]
    given = [Answer("", text, gold=gold) for text in texts]
    given += [
        Answer("", right, gold=gold, thinking_opened=True),
        Answer("<think>", right, {}, gold),
    ]
    assert totals(reward, *given) == [1, 0, 0, 0, 0]


def test_unfinished_thinking_is_not_the_empty_answer():
    given = [Answer("", text, gold=[""]) for text in ("<think>Hm", "<think>Hm</think>")]
    assert totals("exact_match", *given) == [0, 1]


def test_functions_get_the_thinking_the_final_answer_and_the_cut():
    seen = {}

    def reward(completions, thinking, final_answers, truncated):
        seen.update(whole=completions, thinking=thinking, final=final_answers, cut=truncated)
        return [1, 1]

    totals(reward, "a</think>b", Answer("", "<think>c", truncated=True))
    assert seen == {
        "whole": ["a</think>b", "<think>c"],
        "thinking": ["a", "c"],
        "final": ["b", ""],
        "cut": [False, True],
    }


def test_math_checks_equivalence_and_outlives_a_timeout_off_the_main_thread(caplog):
    rows = [
        (r"So \boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{(x + 1)^2}", "x^2 + 2x + 1", 1),
        (r"2\sqrt{3}", r"\sqrt{12}", 1),
        (r"\boxed{3}", r"2\sqrt{3}", 0),
        (r"\boxed{[0, 1)}", "[0, 1]", 0),
        ("It is 1,200 in all.", "3 * 400 is the sum\n#### 1200", 1),
        (r"<think>\boxed{4}</think>I give up.", "4", 0),
        ("", "4", 0),
        ("4", "", None),
        (r"\boxed{9^{9^{9^{9^{9}}}}}", "4", None),
        (r"\boxed{0.5}", 0.5, 1),
    ]
    rewards = load("math,column=right,timeout=3")
    given = [Answer("", text, {"right": right}) for text, right, _ in rows]
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(rewards.score, given).result()
    assert [score.total for score in scores] == [expected for *_, expected in rows]
    assert "within timeout=3 seconds" in caplog.text


ABROAD = [
    ("温度是-7。", "-7", 1),
    ("温度是-7。", "7", 0),
    ("他买了２４本书。", "24", 1),
    ("ได้24", "24", 1),
    ("कुल २४ हैं।", "24", 1),
    ("Es sind 2,25 Meter.", "2.25", 1),
    ("Es sind 2,25 Meter.", "25", 0),
    ("Всего 0,125", "0.125", 1),
    ("Son 12.345,6 euros.", "12345.6", 1),
    ("Il y en a 4 096.", "4096", 1),
    ("Il y en a 4 096.", "96", 0),
    ("There are 4,096.", "4096", 1),
    ("It costs 1,25,000 rupees.", "125000", 1),
    (r"\boxed{2,25}", "2.25", 1),
]


@pytest.mark.parametrize("kind", ["numeric", "math"])
def test_numbers_as_other_languages_write_them(kind):
    scores = load(kind).score([Answer("", text, gold=[gold]) for text, gold, _ in ABROAD])
    assert [(*case[:2], score.total) for case, score in zip(ABROAD, scores, strict=True)] == ABROAD


def test_math_reads_a_bare_matrix_and_a_list():
    vector = r"\begin{pmatrix} -1/2 \\ 4 \\ 9 \end{pmatrix}"
    cases = [(rf"So $\boxed{{{vector}}}.$", vector), ("It is 9.", vector), (r"\boxed{2,1}", "1,2")]
    scores = load("math").score([Answer("", text, gold=[gold]) for text, gold in cases])
    assert [score.total for score in scores] == [1, 0, 1]


def test_token_f1_counts_characters_where_a_script_has_no_spaces():
    cases = [Answer("", text, gold=["长江大桥"]) for text in ("长江大桥。", "长江", "黄河")]
    assert [one.total for one in load("token_f1").score(cases)] == pytest.approx([1, 2 / 3, 0])
    assert load("token_f1", exact_match_rule="squad").score(cases)[0].total == 0
