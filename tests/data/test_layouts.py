import json

import pytest

from upweight.data.reading.dataset import read_dataset, stream
from upweight.data.records import Sentence
from upweight.errors import UserError
from upweight.settings.data import ReadSettings
from upweight.settings.prompts import PromptSettings


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def read(write):
    return lambda *rows, **flags: read_dataset(write(*rows), ReadSettings(**flags))


def answers(example):
    return [(c.text, c.reward, c.rejected) for c in example.completions]


PAIR = [("a", 1, False), ("b", 0, True)]
TURNS = ["<|prompter|>q", "<|assistant|>r", "<|prompter|>s", "<|assistant|>"]
PRO = {"prefix": [TURNS, TURNS], "suffix": ["a", ""], "reward": [-1.5, 2], "sft_index": 0}
A_LOL = {
    "prompt_or_input_text": "q",
    "references": "a",
    "meta_data": {"knowledge": "k"},
    "reward_components": {"fluency": 0.5, "safe": 0.25, "final_reward": 0.7},
}
HISTORY = "\n\nHuman: q\n\nAssistant: r\n\nHuman: s\n\nAssistant:"
DIALOGUE = [user("q"), bot("r"), user("s")]
LAYOUTS = {
    "log": ({"prompt": "q", "completion": "a", "reward": -2}, "q", [("a", -2, False)]),
    "synonyms": ({"Question": "q", "Response ": "a", "rating": "4"}, "q", [("a", 4, False)]),
    "thumbs": ({"prompt": "q", "output": "a", "feedback": "👎🏽"}, "q", [("a", 0, False)]),
    "unscored": ({"question": "q", "answer": 42}, "q", [("42", None, False)]),
    "alpaca": ({"instruction": "q", "input": "i", "output": "a"}, "q\n\ni", [("a", None, False)]),
    "label": ({"prompt": "q", "completion": "a", "label": False}, "q", [("a", 0, True)]),
    "graded label": ({"prompt": "q", "completion": "a", "label": 3}, "q", [("a", 3, False)]),
    "topic label": ({"prompt": "q", "output": "a", "label": "maths"}, "q", [("a", None, False)]),
    "chat": ({"messages": [*DIALOGUE, bot("a")], "score": 2}, DIALOGUE, [("a", 2, False)]),
    "chat and gold": (
        {"messages": [user("q"), bot("a")], "answer": "gold"},
        [user("q")],
        [("a", None, False)],
    ),
    "chat as prompt": (
        {"messages": [user("q")], "response": "a", "source": "web"},
        [user("q")],
        [("a", None, False)],
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        [user("q")],
        [("a", None, False)],
    ),
    "content parts": (
        {
            "prompt": [user([{"type": "text", "text": "q"}])],
            "completion": [bot("a")],
            "label": True,
        },
        [user("q")],
        [("a", 1, False)],
    ),
    "pair": ({"prompt": "q", "chosen": "a", "rejected": "b"}, "q", PAIR),
    "scored pair": (
        {"prompt": "q", "chosen": "a", "rejected": "b", "score_chosen": 8, "score_rejected": 3},
        "q",
        [("a", 8, False), ("b", 3, True)],
    ),
    "chat pair": (
        {"prompt": DIALOGUE, "chosen": [bot("a")], "rejected": [bot("b")]},
        DIALOGUE,
        PAIR,
    ),
    "whole chats": (
        {"prompt": "q", "chosen": [*DIALOGUE, bot("a")], "rejected": [*DIALOGUE, bot("b")]},
        DIALOGUE,
        PAIR,
    ),
    "implicit chats": (
        {"chosen": [user("q"), bot("a")], "rejected": [user("q"), bot("b")], "source": "web"},
        [user("q")],
        PAIR,
    ),
    "implicit text": (
        {"chosen": "Snow is cold", "rejected": "Snow is coal"},
        "Snow is",
        [(" cold", 1, False), (" coal", 0, True)],
    ),
    "transcripts": (
        {"chosen": f"{HISTORY} a\n\nAssistant: more", "rejected": f"{HISTORY} b"},
        DIALOGUE,
        [("a\n\nAssistant: more", 1, False), ("b", 0, True)],
    ),
    "ranking": (
        {"prompt": "q", "completions": ["a", "b", "c"]},
        "q",
        [("a", 1, False), ("b", 0.5, True), ("c", 0, True)],
    ),
    "scored list": (
        {"prompt": "q", "completions": ["a", "b", "c", "d"], "rewards": [None, 1, 5, 5]},
        "q",
        [("c", 5, False), ("d", 5, False), ("b", 1, True), ("a", None, False)],
    ),
    "references": (
        {"prompt": "q", "references": ["a", "b"]},
        "q",
        [("a", None, False), ("b", None, False)],
    ),
    "pro": (PRO, DIALOGUE, [("a", -1.5, False), ("", 2, True)]),
    "a-lol": (A_LOL, "q", [("a", 0.7, False)]),
    "prompts": ({"prompt": "q", "label": True}, "q", []),
    "chat prompts": ({"messages": DIALOGUE}, DIALOGUE, []),
}


@pytest.mark.parametrize(("row", "prompt", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_are_recognised_without_flags(read, row, prompt, expected):
    [example] = read(row).examples
    assert example.prompt == prompt
    assert answers(example) == expected


@pytest.mark.parametrize("totals", [[0.25, 0.75, None, 0.5], [None] * 4])
@pytest.mark.parametrize("row", [row for row, _, _ in LAYOUTS.values()], ids=LAYOUTS)
def test_a_scored_file_reads_back_with_the_new_rewards(write, read, row, totals):
    [record] = stream(write(row, name="before.jsonl"), ReadSettings())
    texts = [completion.text for completion in record.example.completions]
    totals = totals[: len(texts)]
    scored = record.with_rewards(totals, [{"size": len(text), "failed": None} for text in texts])
    [example] = read(scored).examples
    assert record.row == row
    assert example.prompt == record.example.prompt
    assert {c.text: (c.reward, c.components) for c in example.completions} == {
        text: (total, {"size": len(text)}) for text, total in zip(texts, totals, strict=True)
    }


def test_only_pro_files_as_published_hold_logits(write, read):
    [record] = stream(write(PRO), ReadSettings())
    assert read(PRO).layout == "pro"
    assert read(record.with_rewards([0.1, 0.9], [{}, {}])).layout == "pro-scored"


def test_rows_with_one_prompt_form_a_group_and_keep_their_rankings_apart(read):
    rows = [{"prompt": p, "chosen": "a", "rejected": "b", "n": n} for n, p in enumerate("zyz")]
    dataset = read(*rows)
    assert [example.prompt for example in dataset.examples] == ["z", "y"]
    group = dataset.examples[0].completions
    assert [(c.ranking, c.columns["n"]) for c in group] == [(0, 0), (0, 0), (2, 2), (2, 2)]
    assert dataset.describe().startswith("3 rows, 2 prompts, 6 answers (pairs layout: prompt from")


class Both(ReadSettings, PromptSettings):
    pass


def test_rows_that_a_template_tells_apart_are_no_group(write):
    path = write(*({"prompt": "", "completion": "a", "fact": fact} for fact in "xyx"))
    examples = read_dataset(path, Both(prompt_template="{fact} {prompt}")).examples
    assert [(e.columns["fact"], len(e.completions)) for e in examples] == [("x", 2), ("y", 1)]


@pytest.mark.parametrize("column", ["row id", "prompt", "eos"])
def test_a_column_that_the_template_does_not_fill_in_parts_no_group(write, column):
    path = write(*({"ask": "q", "completion": "a", column: value} for value in "xy"))
    settings = Both(prompt_column="ask", prompt_template="{row id} {prompt}{eos}")
    assert [len(e.completions) for e in read_dataset(path, settings).examples] == [2]


def test_other_columns_reach_rewards(read):
    def columns(row):
        return read(row).examples[0].columns

    assert columns({"question": "q", "answer": "4", "id": 7}) == {"answer": "4", "id": 7}
    assert columns({"prompt": "q", "completion": "a", "reward": 1}) == {}
    assert columns(PRO)["sft_index"] == 0
    assert columns(A_LOL)["knowledge"] == "k"
    assert read(A_LOL).examples[0].completions[0].components == {"fluency": 0.5, "safe": 0.25}


def test_flags_name_other_columns(read):
    row = {"prompt": "no", "In": "q", "out": "a", "worse": "b", "reward": 1, "mark": 3}
    [log] = read(row, prompt_column="in", completion_column="out", reward_column="mark").examples
    [pair] = read(row, chosen_column="out", rejected_column="worse").examples
    assert (log.prompt, answers(log)) == ("q", [("a", 3, False)])
    assert answers(pair) == PAIR
    with pytest.raises(UserError, match=r"no column 'marks' for --reward-column.*'mark'"):
        read(row, reward_column="marks")


def test_unusable_rows_are_counted_and_still_streamed(write, caplog):
    path = write(
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": " ", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": None, "rejected": "b"},
        {"prompt": "q", "chosen": [user("x"), bot("a")], "rejected": [user("y"), bot("b")]},
    )
    dataset = read_dataset(path, ReadSettings())
    assert dataset.rows == 1
    assert dataset.dropped == {"no prompt": 1, "no answer": 1, "answers to different prompts": 1}
    assert "rows.jsonl, line 3" in caplog.text
    assert [record.where[-1] for record in stream(path, ReadSettings())] == ["1", "2", "3", "4"]


GOOD = {"prompt": "q", "completion": "a", "reward": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"reward": float("nan")}, "'reward'.*not a finite"),
        (GOOD | {"reward": "-inf"}, "'reward'.*not a finite"),
        (GOOD | {"reward": 10**400}, "'reward'.*not a finite"),
        (GOOD | {"reward": "great"}, "'reward'.*'great' is not a score"),
        (GOOD | {"reward": [1, 2]}, "'reward'.*expected 1 entry, one for each answer"),
        (GOOD | {"prompt": None}, "'prompt'.*null"),
        (GOOD | {"prompt": {"a": 1}}, "'prompt'.*expected text"),
        (GOOD | {"prompt": [{"role": "user"}]}, "'prompt'.*needs a 'role' and a 'content'"),
        (GOOD | {"prompt": [user([{"type": "audio"}])]}, "'prompt'.*only text"),
        (GOOD | {"completion": "\ud83d"}, "'completion'.*half of a character"),
        ({"prompt": "q", "reward": 1}, "'completion': other rows have it"),
    ],
)
def test_errors_name_file_line_and_column(read, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2, column {message}"):
        read(GOOD, row)


def test_a_file_without_a_prompt_column_lists_what_it_has(read):
    with pytest.raises(UserError, match=r"--prompt-column. The columns are 'x', 'completion'"):
        read({"x": "q", "completion": "a"})


def test_scores_that_begin_late_are_never_ignored(read):
    unscored = {"prompt": "q", "completion": "a"}
    assert answers(read(unscored, GOOD).examples[0]) == [("a", None, False), ("a", 1, False)]
    with pytest.raises(UserError, match="line 1001, column 'reward'"):
        read(*[unscored] * 1000, GOOD)


SENTENCES = [{"text": "Yes.", "reward": 1}, {"text": "No.", "reward": 0.5}]
JUDGED = {"prompt": "q", "completion": "Yes. No.", "sentence_rewards": SENTENCES}


def test_stored_sentences_give_the_reward_where_no_column_does(read):
    for cell in (SENTENCES, json.dumps(SENTENCES), [SENTENCES]):
        dataset = read(JUDGED | {"sentence_rewards": cell}, JUDGED | {"sentence_rewards": None})
        judged, unjudged = dataset.examples[0].completions
        assert judged.sentences == ((0, 4, 1), (5, 8, 0.5))
        assert (judged.reward, judged.columns, dataset.reward_kind) == (0.75, {}, "scores")
        assert (unjudged.reward, unjudged.sentences) == (None, ())
    assert answers(read(JUDGED | {"reward": 3}).examples[0]) == [("Yes. No.", 3, False)]
    [other_scale] = read(JUDGED | {"stars": 3}, reward_column="stars").examples[0].completions
    assert not other_scale.sentences
    with pytest.raises(UserError, match=r"line 1, column 'sentence_rewards'.*not in the answer"):
        read(JUDGED | {"completion": "Edited."})


def test_sentences_are_written_in_the_rows_order_and_stale_ones_dropped(write, read):
    row = {"prompt": "q", "completions": ["Bad.", "Good."], "rewards": [0, 1]}
    [record] = stream(write(row), ReadSettings())
    scored = record.with_rewards([1, 0], [{}, {}], [[Sentence(0, 5, 0.9)], []])
    assert scored["sentence_rewards"] == [[], [{"text": "Good.", "reward": 0.9}]]
    assert [one.sentences for one in read(scored).examples[0].completions] == [((0, 5, 0.9),), ()]
    [record] = stream(write(JUDGED), ReadSettings())
    assert "sentence_rewards" not in record.with_rewards([1], [{}])


def test_a_deeply_nested_cell_is_refused(read):
    with pytest.raises(UserError, match=r"line 1.*(nested deeper|not valid JSON)"):
        read({"prompt": "q", "images": "[" * 700 + "]" * 700})
