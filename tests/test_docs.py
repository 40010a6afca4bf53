"""The manual's examples run as they are written, with tiny models under the real ones' names."""

import csv
import html
import json
import math
import re
import runpy
import shlex
import zipfile
from pathlib import Path

import chatting
import pytest
import tiny
import toy
import transformers
from judging import mock, own_cache  # noqa: F401
from using import base, rows, shell  # noqa: F401

import upweight
from upweight.cli.app import app
from upweight.methods.config import config_class
from upweight.settings.base import flag

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))
MAPS = sorted((ROOT / "src").rglob("README.md"))
# These only have to parse: they need a public data set or a server, or wait for a person. Other
# tests run their like.
NOT_RUN = re.compile(
    r"^demo|downloads/|ScienceQA|data/(hh|sq|gsm|sentiment)|pictures\.jsonl|handoff|runs/offline"
    r"|runs/orders/check|--judge me|^chat|--push-to-hub|^serve|vllm:"
)
OWN_METHOD = re.compile(r"--method \w+\.py")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = "{% for turn in messages %}{{ turn.content }} {{ eos_token }} {% endfor %}"
CLASSIFIER = transformers.AutoModelForSequenceClassification


def blocks(page):
    return re.findall(r"```(sh|python|yaml)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def named_files(page):
    """The blocks that follow a file's name and a colon."""
    return re.findall(r"`(\w+\.\w+)`:\n\n```\w+\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("upweight ")]


def runnable(page):
    found = (
        words for language, code in blocks(page) if language == "sh" for words in commands(code)
    )
    return [words for words in found if not NOT_RUN.search(shlex.join(words))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", PAGES + MAPS, ids=lambda page: f"{page.parent.name}-map" if page in MAPS else page.stem
)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in (words for _, code in blocks(page) for words in commands(code)):
        if not OWN_METHOD.search(shlex.join(words)):  # Its file brings its flags. It is run below.
            app.parse_args(words, exit_on_error=False)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_reference_of_settings_is_current_and_has_every_flag():
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    generated = runpy.run_path(ROOT / "docs" / "make_settings.py")["page"]()
    assert page == generated, "docs/settings.md is stale. Run `make docs`."
    assert set(map(flag, config_class().model_fields)) <= set(
        re.findall(r"^- `(--[\w-]+)", page, re.MULTILINE)
    )


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    causal = tiny.save(folder / "causal", n_layer=1, n_positions=16)
    classifier = tiny.save(folder / "classifier", "bert", auto=CLASSIFIER)
    chat = tiny.save(folder / "chat", "llama", num_hidden_layers=1, max_position_embeddings=16)
    Path(chat, "chat_template.jinja").write_text(TURNS)
    labels = {"id2label": {0: "contradiction", 1: "entailment"}}
    return {
        "distilbert/distilgpt2": causal,
        CHAT_MODEL: chat,
        "HuggingFaceTB/SmolLM2-360M-Instruct": chat,
        "google/flan-t5-small": causal,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
        "facebook/bart-large-mnli": tiny.save(folder / "nli", "bert", auto=CLASSIFIER, **labels),
        "distilbert/distilbert-base-uncased": tiny.save(
            folder / "bert", "bert", auto=transformers.AutoModel
        ),
    }


@pytest.fixture
def folder(shell, hub):  # noqa: F811
    """What the pages take their reader to have. A folder's name hides the hub's."""
    for name, model in hub.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model)
    with Path("logs.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["prompt", "completion", "reward"])
        table.writeheader()
        table.writerows(toy.logs(12))
    toy.write("questions.jsonl", [row | {"completion": "good fun"} for row in toy.prompts(12)])
    for name in ("imdb", "exam"):
        Path("data", name).mkdir(parents=True)
    toy.write("data/imdb/train.jsonl", toy.logs(12))
    exam = {"completion": "The answer is (A).", "subject": "art", "level": 1}
    toy.write("data/exam/test.jsonl", [row | exam for row in toy.prompts(4)])
    Path("rubric.txt").write_text("Say how nice it is, from 0 to 1.")


def prepare_for_agents(monkeypatch):
    """Their models must be able to spell a call."""
    example = ROOT / "examples" / "orders"
    template, controls = (example / "template.jinja").read_text(), ["<|im_start|>", "<|im_end|>"]
    chatting.save("speller", template, stops=controls[1:], controls=controls)
    for name in map(Path, (CHAT_MODEL, "Qwen/Qwen2.5-0.5B-Instruct")):
        name.parent.mkdir(exist_ok=True)
        name.unlink(missing_ok=True)
        name.symlink_to(Path("speller").absolute())
    Path("examples").symlink_to(example.parent)
    monkeypatch.syspath_prepend(example)
    runpy.run_path(example / "make_data.py")["main"](Path("runs/orders/data"))


def make_inputs(shell, words):  # noqa: F811
    """Those that another page's commands write."""
    for seed, run in enumerate(("runs/first", "runs/second")):
        is_read = run in words and ("--resume" in words or words[words.index(run) - 1] != "--out")
        if is_read and not Path(run).exists():
            given = "--data logs.csv --test prompts.jsonl --reward r.py:nice --val none --steps 1"
            given += f" --seed {seed} --out {run}"
            shell(f"train --method wbc --model distilbert/distilgpt2 {given}")
    if words[1] == "answers.jsonl":
        toy.write("answers.jsonl", toy.logs(2))
    if words[0] == "train" and (log := "runs/orders/episodes.jsonl") in words:
        # A random model never succeeds, and logs of failures alone are refused.
        toy.write(log, [row | {"reward": place % 2} for place, row in enumerate(rows(log))])


def shortened(line, page):
    """The pages' budgets are for real models, and so little data would get three epochs."""
    if page.stem.startswith("guide"):
        less = {"train": " --steps 2 --eval-prompts 4", "generate": " --max-prompts 4"}
        line = re.sub(r" --(steps|epochs|max-prompts) \d+", "", line)
        return line + less.get(line.split()[0], "") * ("--data" in line)
    if re.match(r"train \w", line):
        return line + " --steps 2"
    is_open = line.startswith("train") and not re.search("--(steps|epochs|rounds|resume)", line)
    return line + " --epochs 1" * is_open


def judge(call):
    if "answer" not in call.record:
        return {"winner": "tie"}
    return {"score": float("good" in call.record["answer"]), "correction": "good fun"}


def after(words, flag):
    return words[words.index(flag) + 1] if flag in words else None


def assert_loads(model):
    """And computes: a policy gives log-probs, and a reward model gives scores."""
    adapter = Path(model, "adapter_config.json")
    if adapter.exists() and json.loads(adapter.read_text())["task_type"] == "SEQ_CLS":
        scored = upweight.score(toy.logs(1), reward=f"hf:{model}", out=f"{model.parent}.jsonl")
        assert all(math.isfinite(row["reward"]) for row in rows(scored))
    else:
        (logprobs,) = upweight.load_policy(model).logprobs([([3, 4], [[5, 6]])])
        assert -math.inf < logprobs.sum() < 0


def assert_has_verdict(run):
    assert run.summary["outcome"] in ("gain", "loss", "no_measurable_gain", "not_measured")
    assert run.summary["verdict"].split(".")[0] in html.unescape(run.report.read_text("utf-8"))


def assert_trained(run):
    losses = [row["loss"] for row in toy.updates(run)]
    assert len(losses) == run.summary["steps"] > 0
    assert all(map(math.isfinite, losses))
    assert_has_verdict(run)
    assert_loads(run.model)


def check_train(words, printed):
    run = upweight.Run.at(after(words, "--out"))
    if "--dry-run" in words:
        assert re.search(r"^method: (?!auto)", printed, re.MULTILINE)
        assert re.search(r"^# Updates: ", printed, re.MULTILINE)
        assert not run.finished
    elif "--resume" in words:
        assert "already finished" in printed
    else:
        assert_trained(run)
        assert " ".join(run.summary["verdict"].split()[:4]) in printed


def check_generate(words, printed):
    if out := after(words, "--out"):
        asked = [one.prompt for one in upweight.read(after(words, "--data"))]
        prompts = min(len(asked), int(after(words, "--max-prompts") or len(asked)))
        assert len(rows(out)) == prompts * int(after(words, "--samples") or 1)
        assert any(one.text for example in upweight.read(out) for one in example.completions)
    else:
        (answer,) = upweight.generate(
            model=after(words, "--model"), prompt=after(words, "--prompt")
        )
        assert answer.strip()
        assert answer.strip() in printed


def check_score(words, printed):
    answers = sum(len(example.completions) for example in upweight.read(words[1]))
    assert [math.isfinite(row["reward"]) for row in rows(after(words, "--out"))] == [True] * answers


def check_correct(words, printed):
    corrected = [row["completion"] for row in rows(after(words, "--out"))]
    assert corrected == ["good fun"] * len(rows(words[1]))


def check_evaluate(words, printed):
    run = upweight.Run.at(after(words, "--out"))
    answers = rows(run.path / "outputs/after.jsonl")
    assert answers
    if "--reward" in words or "--environment" in words:
        mean = sum(row["reward"] for row in answers) / len(answers)
        assert run.summary["after"]["reward"] == pytest.approx(mean, abs=1e-5)
    assert_has_verdict(run)


def check_export(words, printed):
    out = Path(after(words, "--out"))
    assert (out / "adapter_config.json").exists() == ("--merge" not in words)
    assert_loads(out)


def check_compare(words, printed):
    runs = [word for word in words if word.startswith("runs/")]
    assert all(Path(run).name in printed for run in runs)
    if "--judge" in words:
        assert re.search(r"\btie", printed, re.IGNORECASE)  # as the judge said of every pair
    if out := after(words, "--out"):
        assert list(Path(out).glob("*.html"))


def check_inspect(words, printed):
    assert f"{len(upweight.read(words[1]))} prompts" in printed


def check_report(words, printed):
    assert "report.html" in printed
    assert_has_verdict(upweight.Run.at(words[1]))


CHECKS = {
    "train": check_train,
    "generate": check_generate,
    "score": check_score,
    "correct": check_correct,
    "evaluate": check_evaluate,
    "export": check_export,
    "compare": check_compare,
    "inspect": check_inspect,
    "report": check_report,
}


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if runnable(p) or p.stem in ("python", "trl")],
    ids=lambda page: page.stem,
)
def test_examples_run(page, folder, shell, mock, monkeypatch):  # noqa: F811
    mock.script = judge
    for name, text in named_files(page):
        Path(name).write_text(text)
    if page.stem == "guide-agent":
        prepare_for_agents(monkeypatch)
    for language, code in blocks(page):
        if language == "python" and "from trl import" not in code:
            exec(code, {})
            for out in re.findall(r'out="(runs/\w+)"', code):
                assert_trained(upweight.Run.at(out))
        for words in commands(code):
            if NOT_RUN.search(line := shlex.join(words)):
                continue
            make_inputs(shell, words)
            line = shortened(line, page).replace("http://localhost:8000/v1", mock.url)
            CHECKS[words[0]](shlex.split(line), shell(line))


def test_the_notebook_runs(folder, capsys):
    cells = json.loads((ROOT / "examples" / "colab.ipynb").read_bytes())["cells"]
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install.startswith("%pip install")
    exec("\n".join(code), {})
    assert_trained(upweight.Run.at("runs/first"))
    assert "After: " in capsys.readouterr().out
    assert "summary.json" in zipfile.ZipFile("first.zip").namelist()
