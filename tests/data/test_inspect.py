import json

import pytest

from upweight.cli.inspect_view import show
from upweight.commands.inspect import describe
from upweight.data.inspection import TokenLengths
from upweight.data.reading.dataset import Dataset
from upweight.data.records import Completion, Example
from upweight.data.scale import RewardScale
from upweight.runtime.terminal import printable


def dataset(*examples, layout="log"):
    columns = {"prompt": "prompt", "reward": "reward"}
    return Dataset(list(examples), layout, columns, len(examples), {"empty": 2})


LOG = dataset(
    Example("one two", [Completion("a", 1), Completion("a", 2), Completion("a b c", 6)]),
    Example([{"role": "user", "content": "one two three four"}], [Completion("")]),
)


def test_counts_and_rewards():
    found = describe(LOG)
    counts, rewards = found.counts, found.rewards
    assert (counts.prompts, counts.answers, counts.scored, counts.empty_answers) == (2, 4, 3, 1)
    assert (counts.duplicate_answers, counts.conflicting_duplicates) == (1, 1)
    assert (found.length_unit, found.prompt_lengths.spread.mean) == ("words", 3)
    assert (rewards.spread.mean, rewards.spread.median, rewards.prompts_with_contrast) == (3, 2, 1)
    # Deviations (-2, -1, 3) and (-2/3, -2/3, 4/3): 6 / sqrt(14 * 8/3).
    assert rewards.length_correlation == pytest.approx(0.98198, abs=1e-5)
    assert [(bar.low, bar.count) for bar in rewards.histogram] == [(1, 1), (2, 1), (6, 1)]
    notes = " ".join(found.notes)
    assert "Longer answers" in notes and "--model or --tokenizer" in notes


def test_truncation_and_advantages():
    found = describe(LOG, TokenLengths([4, 6], [2, 2, 10, 6], 6, 4), [1, 3, 0, -2])
    assert found.prompt_lengths.truncation.texts_cut == 0
    cut = found.answer_lengths.truncation
    assert (cut.texts_cut, cut.share_of_texts, cut.share_of_tokens) == (2, 0.5, 8 / 20)
    assert found.advantages.positive_share == 0.5
    assert found.advantages.effective_sample_size == 16 / 10
    assert "--model" not in " ".join(found.notes)
    assert json.loads(json.dumps(found.model_dump(), allow_nan=False))["format_version"] == 1


def test_pairs_with_logits():
    def pair(number, *answers):
        return Example(str(number), [Completion(*answer, ranking=number) for answer in answers])

    pairs = [pair(0, ("a b", -1), ("a", 2)), pair(1, ("a", 3), ("b", 0))]
    found = describe(dataset(*pairs, layout="pro"))
    assert found.preferences.model_dump() == {"pairs": 2, "longer_wins": 0.75, "reward_agrees": 0.5}
    assert found.rewards.mapping == RewardScale.fit([-1, 2, 3, 0], logits=True).describe()


def test_data_with_nothing_to_learn_says_so(capsys):
    show(describe(dataset(Example("q"))))
    show(describe(dataset(Example("q", [Completion("a")]))))
    show(describe(dataset(Example("q", [Completion("a", 1), Completion("b c", 1)])), None, [0, 0]))
    printed = capsys.readouterr().out
    for note in (
        "only prompts",
        "No answer has a reward",
        "reward is the same",
        "No answer is better",
    ):
        assert note in printed


def test_users_text_is_shown_as_text(capsys):
    answer = Completion(":smile:", 1, components={"[/]": 1})
    show(describe(dataset(Example("[red]x[/blue]\x1b[2J", [answer]))))
    printed = capsys.readouterr().out
    assert r"[red]x[/blue]\x1b[2J" in printed and ":smile:" in printed and "[/]" in printed
    assert printable("é\t\n\r\x9b\u202e\ud800") == "é\t\n" + r"\r\x9b\u202e\ud800"


def test_a_column_with_a_role_is_not_among_the_others(capsys):
    example = Example("q", [Completion("a", 1)], columns={"reply": "a", "day": "Monday"})
    show(describe(Dataset([example], "log", {"completion": "reply"}, 1, {})))
    assert "other columns day " in " ".join(capsys.readouterr().out.split())
