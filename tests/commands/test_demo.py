import tiny
from using import rows

from upweight.commands import demo
from upweight.run import Run


def test_the_demo_trains_on_its_own_samples_and_is_judged_on_unseen_subjects(
    shell, base, monkeypatch
):
    subjects = {"train": "film plot fun", "val": "long", "test": "short dull"}
    monkeypatch.setattr(demo, "_SUBJECTS", subjects)
    monkeypatch.setattr(demo, "REWARD", "r.py:nice")
    monkeypatch.setitem(demo._SAMPLING, "model", base)
    monkeypatch.setitem(demo._SAMPLING, "max_completion_tokens", 4)
    monkeypatch.setitem(demo._SAMPLING, "dtype", "float32")
    printed = shell("demo --out demo")

    logs, judged = rows("demo/data/logs.jsonl"), rows("demo/outputs/after.jsonl")
    assert all(set(row["completion"].split()) <= tiny.VOCABULARY.keys() for row in logs)
    assert not {row["prompt"] for row in logs} & {row["prompt"] for row in judged}
    summary = Run.at("demo").summary
    assert summary["gain"]["mean"] > 0
    assert summary["verdict"] in printed
    assert printed.count("\n  before ") == printed.count("\n  after  ") == 5


def test_no_subject_is_in_two_splits():
    subjects = " ".join(demo._SUBJECTS.values()).split()
    assert len(subjects) == len(set(subjects))
