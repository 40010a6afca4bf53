"""A toy task in the tiny tokenizer's words: whatever the prompt, say something nice."""

import json
import random
from itertools import product
from pathlib import Path

import upweight

DEVICE = "cpu"
"""For a test that is marked `any_device`, this is pytest's --device."""
NICE = ["good", "great", "fun"]
OTHER = ["bad", "dull", "long", "short", "no"]
_PROMPT_WORDS = ["the", "a", "film", "plot", "was", "is", "very"]
_PROMPTS = [" ".join(words) for size in (2, 3) for words in product(_PROMPT_WORDS, repeat=size)]
random.Random(0).shuffle(_PROMPTS)


def niceness(text):
    """The share of nice words."""
    words = text.split()
    return sum(word in NICE for word in words) / max(len(words), 1)


def reward(completions):
    return [niceness(text) for text in completions]


def prompts(count=40):
    return [{"prompt": prompt} for prompt in _PROMPTS[:count]]


def logs(count=40, answers=4):
    """`answers` scored rows for each of `count` prompts."""
    draws = random.Random(1)
    texts = [(p, _answer(draws, NICE + OTHER)) for p in _PROMPTS[:count] for _ in range(answers)]
    return [{"prompt": p, "completion": text, "reward": niceness(text)} for p, text in texts]


def pairs(count=40):
    draws = random.Random(2)
    return [
        {"prompt": prompt, "chosen": _answer(draws, NICE), "rejected": _answer(draws, OTHER)}
        for prompt in _PROMPTS[:count]
    ]


def write(path, rows):
    """Write JSONL, and return the path as text."""
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def train(out, **settings):
    """`upweight.train` on DEVICE in fp32, with answers of at most four tokens. a_lol, if new."""
    small = {"device": DEVICE, "dtype": "float32", "max_completion_tokens": 4}
    small |= {} if Path(out, "config.yaml").exists() else {"method": "a_lol"}
    return upweight.train(out=out, **small | settings)


def splits(settings):
    """Those that a new run with these settings would have."""
    from upweight.data.reading.dataset import read_dataset
    from upweight.planning.splits import divide, needs_test, read_sources
    from upweight.planning.stored_runs import trained_before

    data = read_dataset(settings.data, settings)
    sources = read_sources(settings, needs_test(settings, data), data)
    return divide(sources, settings, trained_before(settings.model))


def metrics(run):
    """The rows of metrics.jsonl, of a run or of its folder."""
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def updates(run):
    return [row for row in metrics(run) if "loss" in row]


def validations(run):
    return [row for row in metrics(run) if "loss" not in row]


def weights(run):
    """Every tensor of a run's model, by file and name."""
    from safetensors.torch import load_file

    files = {str(p.relative_to(run.model)): p for p in run.model.rglob("*.safetensors")}
    return {(file, k): v for file, path in files.items() for k, v in load_file(path).items()}


def _answer(draws, words):
    return " ".join(draws.choices(words, k=draws.randint(1, 3)))
