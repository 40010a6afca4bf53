"""A made-up data set in the layout of ScienceQA's own files."""

import json
from pathlib import Path

from PIL import Image

WORDS = ["good", "bad", "film", "plot", "great", "dull", "fun", "long"]


def problem(**changes):
    return {
        "question": "Which is\na rock?",
        "choices": ["ice", "slate"],
        "answer": 1,
        "hint": "",
        "image": None,
        "grade": "grade6",
        "subject": "natural science",
        "lecture": "Rocks are hard.\nThey last.",
        "solution": "Slate  is hard.",
        "split": "train",
    } | changes


def problems(count=20):
    """In the tiny tokenizer's words. Every other one names an image."""
    return {
        str(n): problem(
            question=f"{WORDS[n % 8]} {WORDS[n // 8]} ?",
            solution=f"the {WORDS[n % 8]} is {WORDS[n // 8]} . yes .",
            answer=n % 2,
            image="image.png" if n % 2 else None,
            subject="social science" if n % 3 else "natural science",
            split=["train", "train", "train", "val", "test"][n % 5],
        )
        for n in range(count)
    }


def write(folder, problems, colour=int, captions=None, splits=None):
    """`colour` gives a problem's shade of grey from its id, or None to leave its image out."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    listed = {"train": [], "val": [], "test": []}
    for pid, one in problems.items():
        listed[one["split"]].append(pid)
        if one["image"] and colour(pid) is not None:
            (place := folder / "images" / one["split"] / pid).mkdir(parents=True)
            Image.new("L", (8, 8), colour(pid)).save(place / one["image"])
    (folder / "problems.json").write_text(json.dumps(problems))
    (folder / "pid_splits.json").write_text(json.dumps(listed | (splits or {})))
    if captions:
        (folder / "captions.json").write_text(json.dumps({"captions": captions}))
    return folder
