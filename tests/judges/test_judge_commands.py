import csv
from pathlib import Path

import pytest
import toy
from judging import Raw, says
from PIL import Image
from using import SMALL, rows, snapshot, weights

import upweight
from upweight.commands.correct import outcome_of, without_repeats
from upweight.evaluation.records import Output
from upweight.evaluation.results import conclude
from upweight.judges.records import Reply
from upweight.models.policy import Policy
from upweight.run import Run


def test_a_spent_budget_stops_a_run_and_still_counts_after_resume(shell, mock, monkeypatch):
    monkeypatch.setenv("UPWEIGHT_JUDGE_KEY", "sk-made-up-for-this-test")
    train = (
        f"train --method grpo --model tiny --data prompts.jsonl --val none {SMALL} --steps 3 "
        f"--batch-size 2 --samples 2 --reward judge:{mock.url} --judge-model m"
    )
    mock.script = lambda call: {"score": len(call.record["answer"]) / 100}
    for resume in ("", "--resume"):
        assert "budget is spent" in shell.refused(f"{train} --out a --judge-max-calls 6 {resume}")
        assert len(mock.calls) == 6
    shell(f"{train} --out a --judge-max-calls 99 --resume")
    assert set(mock.attempts.values()) == {1}
    shell(f"{train} --out b")
    assert weights("a") == weights("b")
    assert "sk-made-up" not in str(snapshot("a"))
    assert Run.at("a").summary["spent"]["judge"]["calls"] >= 12


def test_a_judge_that_is_down_leaves_the_rollout_and_a_checkpoint(shell, mock, spy):
    train = (
        f"train --method grpo --model tiny --data prompts.jsonl --val none --test none {SMALL} "
        f"--steps 3 --batch-size 2 --samples 2 --reward judge:{mock.url} --judge-model m"
    )

    def working(call):
        return {"score": len(call.record["answer"]) / 100}

    mock.script = lambda call: working(call) if len(mock.calls) <= 4 else Raw(503)
    assert "status 503" in shell.refused(f"{train} --out a --judge-retries 0")
    assert len(toy.updates("a")) == 1
    mock.script, rollouts = working, spy(Policy, "sample")
    shell(f"{train} --out a --resume")
    assert sum(call.args[3].samples == 2 for call in rollouts) == 1  # only the third
    shell(f"{train} --out b")
    assert weights("a") == weights("b")


def saved(folder, texts):
    conclude(after=[Output(f"p{i}", text) for i, text in enumerate(texts)]).save(Path(folder))


def test_the_win_rate_takes_both_orders(shell, mock):
    def script(call):
        first, second = call.record["answer_A"], call.record["answer_B"]
        if first == "odd":
            return says("I cannot say.")
        return {"winner": "B" if second == "good" else "A"}  # It likes the first place.

    mock.script = script
    saved("old", ["bad", "bad", "bad", "good", "same", "bad", "bad"])
    saved("new", ["good", "good", "good", "bad", "same", "poor", "odd", "unshared"])
    printed = shell(f"compare old new --judge {mock.url} --judge-model '<m>' --out both")
    assert "66.7%" in printed
    assert len(mock.calls) == 12
    _, row = csv.DictReader(Path("both/compare.csv").read_text().splitlines())
    assert [row[name] for name in ("wins", "ties", "losses", "failures")] == ["3", "2", "1", "1"]
    assert float(row["win_rate_low"]) < 0.5 < float(row["win_rate_mean"])
    page = Path("both/compare.html").read_text("utf-8")
    assert "3 won, 2 tied, 1 lost, 1 failed" in page
    assert "<m>" not in page
    swapped = upweight.compare(["new", "old"], judge=mock.url, judge_model="<m>")
    assert swapped.runs[1].win_rate.rate.mean == pytest.approx(1 / 3)
    assert len(mock.calls) == 13


def test_equal_answers_leave_nothing_to_judge(shell):
    saved("old", ["a", "b"])
    saved("new", ["a", "b"])
    printed = " ".join(shell("compare old new --judge me").split())
    assert "new gave the same answers as old" in printed
    assert "More prompts" not in printed


def test_runs_without_a_shared_prompt_are_not_judged(shell, mock):
    saved("old", ["a"])
    saved("new", [])
    assert "no prompt in common" in shell.refused(f"compare old new --judge {mock.url}")


def test_repeats_go_and_spacing_stays():
    text = " Solution: It is 3.5 m. It is 3.5 m.\nIt is red. It is 3.5 m. It is"
    assert without_repeats(text) == " Solution: It is 3.5 m.\nIt is red. It is"


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Solution:", "empty"),
        ("Same as the original.", "pointer"),
        ("[original rationale]", "pointer"),
        ("No changes are needed.", "pointer"),
        ("The given answer is already correct, so I kept it.", "pointer"),
        ("It does not need any changes.", "pointer"),
        ("The volume stays fixed, so there is no change.", "corrected"),
        ("The answer is correct only for (B), so choose (B).", "corrected"),
        ("(A)", "short"),
        ("The sun is  a planet.", "unchanged"),
        ("The sun is a star.", "corrected"),
        ("The original sun is a star. It shows no change of state.", "corrected"),
        ("The answer is (B), a star.", "corrected"),
    ],
)
def test_what_counts_as_a_correction(reply, outcome):
    assert outcome_of("The sun is a planet.", Reply(text=reply), 0.5) == outcome


def test_corrected_pairs_are_read_as_their_corrections(shell, mock):
    toy.write("pairs.jsonl", [{"prompt": "q", "chosen": "Old good.", "rejected": "Old bad."}])
    mock.script = lambda call: {"correction": "Yes. Yes."}
    shell(f"correct pairs.jsonl --teacher {mock.url} --judge-model m --keep-repeats --out a.jsonl")
    assert [one.text for e in upweight.read("a.jsonl") for one in e.completions] == [
        "Yes. Yes."
    ] * 2


def test_score_says_what_it_spent(shell, mock):
    toy.write("one.jsonl", [{"prompt": "q", "completion": "a"}])
    mock.script = lambda call: {"score": 1}
    printed = shell(f"score one.jsonl --reward judge:{mock.url} --judge-model m --out a.jsonl")
    assert "Reward judge: calls 1," in printed


def test_correct_writes_a_file_to_train_on(shell, mock):
    Image.new("RGB", (4, 4), "red").save("a.png")
    texts = ["Solution: It is blue. It is blue.", " Fine. Fine.", "Odd. Odd."]
    given = [
        {"prompt": f"q{i}", "completion": text, "gold": ["red"], "image": "a.png", "reward": 0}
        for i, text in enumerate(texts)
    ]
    toy.write("generated.jsonl", given)
    replies = {"It is blue.": {"correction": "It is red."}, "Fine.": {"correction": ""}}
    command = f"correct generated.jsonl --teacher {mock.url} --judge-model m --out new/a.jsonl"
    mock.script = lambda call: Raw(503)
    assert "503" in shell.refused(command)
    mock.script = lambda call: says("Hm.")
    assert "every answer" in shell.refused(command)
    mock.script = lambda call: replies.get(call.record["answer"], says("Hm."))
    assert "corrected 1, empty 1, failed 1" in shell(command)
    assert mock.calls[-1].record["reference_answers"] == ["red"]
    assert mock.calls[-1].body["messages"][1]["content"][0]["type"] == "image_url"
    assert [row["original"] for row in rows("new/a.jsonl")] == texts
    examples = upweight.read("new/a.jsonl")
    assert [e.gold for e in examples] == [["Solution: It is red."], [" Fine."], ["Odd."]]
    assert all(len(e.images) == 1 and e.completions[0].reward is None for e in examples)
    assert "already exists" in shell.refused(command)
