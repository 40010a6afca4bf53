"""The manual's examples run, with tiny models in place of the pretrained ones."""

import csv
import re
import shlex
from pathlib import Path

import pytest
import tiny
import toy
import transformers
from using import base, shell  # noqa: F401

from upweight.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SELF_CONTAINED = ["README", "training", "offline", "preferences", "online", "python"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("upweight ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in commands(page):
        app.parse_args(words, exit_on_error=False)
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_examples_run(shell, name):  # noqa: F811
    (page,) = (page for page in PAGES if page.stem == name)
    with Path("logs.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["prompt", "completion", "reward"])
        table.writeheader()
        table.writerows(toy.logs(12))
    stand_ins = {
        "distilbert/distilgpt2": tiny.save("short", n_layer=1, n_positions=16),
        "distilbert/distilbert-base-uncased": tiny.save(
            "bert", "bert", auto=transformers.AutoModel
        ),
        "sentiment": "r.py:nice",
    }
    for words in commands(page):
        shell(shlex.join(stand_ins.get(word, word) for word in words))
        if "--out" in words:
            assert Path(words[words.index("--out") + 1]).exists()
    for code in blocks(page, "python"):
        exec(code.replace("distilbert/distilgpt2", "short"), {})
    assert list(Path("runs").glob("*/summary.json"))
