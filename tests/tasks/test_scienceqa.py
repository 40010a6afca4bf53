import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import science
import toy

import upweight
from upweight.commands.prepare import prepare
from upweight.errors import UserError
from upweight.tasks import scienceqa_formats as formats

PROBLEM = formats.Problem("Why?", "Look. A cat.", ["no", "yes"], 1, "Cats sit.", "It sits.")
Q, C, M = "Question: Why?", "Context: Look. A cat.", "Options: (A) no (B) yes"


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("QCM-A", "Question: Why? Context: Look. A cat. Options: (A) no (B) yes Answer:"),
        ("CQM-E", f"{C} {Q} {M} Solution:"),
        ("QM-LE", f"{Q} {M} Solution:"),
        ("QC-ALE", f"{Q} {C} Solution:"),
        ("QCMG-A", f"{Q} {C} {M} Solution: Cats sit. It sits. Answer:"),
        ("CQMG-A", f"{C} {Q} {M} Solution: Cats sit. It sits. Answer:"),
        ("QCML-A", f"{Q} {C} {M} BECAUSE: Cats sit. Answer:"),
        ("QCME-A", f"{Q} {C} {M} BECAUSE: It sits. Answer:"),
        ("QCMLE-A", f"{Q} {C} {M} BECAUSE: Cats sit. It sits. Answer:"),
        ("QCLM-A", f"{Q} {C} BECAUSE: Cats sit. {M} Answer:"),
        ("QCEM-A", f"{Q} {C} BECAUSE: It sits. {M} Answer:"),
        ("QCLEM-A", f"{Q} {C} BECAUSE: Cats sit. It sits. {M} Answer:"),
        ("QCMA-E", f"{Q} {C} {M} Answer: The answer is (B). Solution:"),
        ("QCA-E", f"{Q} {C} Answer: The answer is (B). BECAUSE: Solution:"),
    ],
)
def test_prompts(layout, expected):
    assert formats.prompt(PROBLEM, layout) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("A", "The answer is (B)."),
        ("E", "Solution: It sits."),
        ("LE", "Solution: Cats sit. It sits.."),
        ("LA", "Cats sit. The answer is (B)."),
        ("EA", "It sits. The answer is (B)."),
        ("LEA", "Cats sit. It sits. The answer is (B)."),
        ("ELA", "It sits. Cats sit. The answer is (B)."),
        ("AL", "The answer is (B). BECAUSE: Cats sit."),
        ("AE", "The answer is (B). BECAUSE: It sits."),
        ("ALE", "The answer is (B). BECAUSE: Cats sit. It sits."),
        ("AEL", "The answer is (B). BECAUSE: It sits. Cats sit."),
    ],
)
def test_targets(output, expected):
    assert formats.target(PROBLEM, f"QCM-{output}") == expected


def test_an_empty_generated_rationale_never_lets_the_solution_through():
    assert formats.prompt(replace(PROBLEM, rationale=""), "QCMG-A") == f"{Q} {C} {M} Answer:"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(source="source", out="out", **options):
    """Each row by its problem's id, with its split."""
    folder = prepare("scienceqa", source, out, **options)
    return {
        row["pid"]: row | {"split": file.stem}
        for file in folder.glob("*.jsonl")
        for row in map(json.loads, file.read_bytes().splitlines())
    }


def test_rows_carry_captions_images_and_categories(caplog):
    problems = {
        "1": science.problem(),
        "2": science.problem(image="image.png", hint="Look.", grade="grade7", split="val"),
        "3": science.problem(image="image.png", split="test"),
    }
    science.write("source", problems, {"2": 9}.get, captions={"2": "A hill.", "3": "A roof."})
    plain, pictured, captioned = (converted(format="qcm-le", out=n)[n] for n in "123")
    assert plain == {
        "prompt": "Question: Which is a rock? Context: N/A Options: (A) ice (B) slate Solution:",
        "completion": r"Solution: Rocks are hard.\nThey last. Slate is hard..",
        "right_answer": "(B) slate",
        **{"pid": "1", "image": None, "image_id": None, "split": "train"},
        **{"subject": "natural science", "given": ["neither"], "grades": "grades 1 to 6"},
    }
    assert "Context: Look. A hill. Options" in pictured["prompt"]
    assert Path(pictured["image"]) == Path.cwd() / "source/images/val/2/image.png"
    assert (pictured["given"], pictured["grades"]) == (["hint", "image"], "grades 7 to 12")
    assert (captioned["image"], captioned["image_id"], captioned["given"]) == (None, "3", ["image"])
    assert "Context: A roof." in captioned["prompt"]
    assert "1 of 2 images has no file, such as problem 3's" in caplog.text
    assert [len(upweight.read("1", split=s)[0].images) for s in ("train", "val")] == [0, 1]

    bare = converted(captions="none", format="QCM-LA", literal_newlines=False)
    assert "Context: Look. Options" in bare["2"]["prompt"]
    assert bare["2"]["completion"] == "Rocks are hard. They last. The answer is (B)."


def test_one_question_about_two_images_is_two_prompts():
    splits = ["train", "train", "val", "test"]
    problems = {str(n): science.problem(image="i.png", split=s) for n, s in enumerate(splits)}
    science.write("source", problems, lambda pid: 3 if pid == "0" else int(pid))
    assert sorted(converted()) == ["1", "2", "3"]  # Problem 0 is the test problem again.


def test_any_listed_split_can_be_chosen():
    science.write("source", science.problems(), splits={"minitrain": ["1", "5"]})
    rows = converted(train_split="minitrain")
    assert [pid for pid, row in rows.items() if row["split"] == "train"] == ["1", "5"]


def test_a_file_of_unlisted_problems_goes_by_its_own_splits():
    science.write("source", {"99": science.problem()})
    Path("source/more.json").write_text(json.dumps(science.problems(5)))
    assert converted("source/more.json")["3"]["split"] == "val"


def test_splitting_afresh_shares_out_images_and_keeps_relatives_together():
    problems = science.problems(60)
    for pid, one in problems.items():
        one["split"] = "test" if one["image"] else "train"
        if int(pid) >= 56:
            one["question"] = problems["0"]["question"].upper()
    problems["2"]["solution"] = problems["4"]["solution"]
    science.write("source", problems, lambda pid: 1 if int(pid) < 10 else int(pid))
    for seed in range(5):
        rows = converted(resplit=True, seed=seed, out=f"out{seed}")
        for relatives in ([0, 56, 57, 58, 59], [1, 3, 5, 7, 9], [2, 4]):
            assert len({rows[str(pid)]["split"] for pid in relatives}) == 1
        with_image = [row["split"] for row in rows.values() if row["image"]]
        assert set(with_image) == {"train", "val", "test"}
        assert with_image.count("train") >= 15


def test_rationales_are_matched_by_id_or_as_published_by_order():
    problems = science.problems(10)
    science.write("source", problems, splits={"test": ["9", "4"]})
    ours = [{"pid": pid, "completion": f"Mine {pid}."} for pid in reversed(problems) if pid != "0"]
    rows = converted(format="QCMG-A", rationales=toy.write("ours.jsonl", ours))
    assert rows.keys() == problems.keys() - {"0"}
    assert all(row["prompt"].endswith(f"slate Mine {pid}. Answer:") for pid, row in rows.items())

    Path("theirs").mkdir()
    for name, preds in {"train": list("abcdef"), "eval": ["g", "h"], "test": ["i", "j"]}.items():
        Path(f"theirs/predictions_ans_{name}.json").write_text(json.dumps({"preds": preds}))
    rows = converted(format="QCMG-A", rationales="theirs", out="published")
    assert [rows[pid]["prompt"].split()[-2] for pid in "0123456789"] == list("abcgjdefhi")
    with pytest.raises(UserError, match="6 rationales for 2 problems"):
        converted(format="QCMG-A", rationales="theirs", train_split="val", out="refused")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"answer": 2}, {}, "problem 1: 'answer' is 2"),
        ({"choices": None}, {}, "problem 1: 'choices' must be a list"),
        ({"grade": "high"}, {}, "problem 1: 'grade'"),
        ({}, {"format": "QCM"}, "Inputs: QCM, CQM"),
        ({}, {"test_split": "mini"}, "no split 'mini'. There are: train, val, test"),
        ({}, {"rationales": "r.jsonl"}, "QCM-A would ignore --rationales"),
        ({}, {"rationales": "r.jsonl", "format": "QCMG-A"}, "Cannot read r.jsonl"),
        ({}, {"captions": "absent.json"}, "Cannot read absent.json"),
    ],
)
def test_faults_name_their_cause(change, options, message):
    science.write("source", science.problems(5) | {"1": science.problem(**change)})
    with pytest.raises(UserError, match=re.escape(message)):
        converted(**options)
    assert not Path("out").exists()


def test_other_tasks_refuse_its_options():
    with pytest.raises(UserError, match="gsm8k does not take --resplit"):
        prepare("gsm8k", "source", "out", resplit=True)
