"""How CPU time, memory and disk grow with turns, answers to a prompt, and the length of a text.

    python benchmarks/growth.py [turns] [answers] [texts] [--size 300]

Ten times the turns or answers may cost twelve times the time and disk, and a huge text only
seconds and a gigabyte. The tokenizer is real and the model a stand-in, so that the data's cost
shows. Each job runs in a fork, after the imports. It exits with 1 if a job is over its allowance.
"""

import argparse
import csv
import json
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import upweight
from upweight.commands.inspect import inspect
from upweight.errors import UserError
from upweight.settings.commands import InspectSettings

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALLOWED_GROWTH, ALLOWED_SECONDS, ALLOWED_BYTES = 12, 30, 1e9
HUGE = (15_000_000, 20_000_000)
"""Characters: under the limit on a record, where a text is cut, and over it."""

SMALL = {"model": "model", "device": "cpu", "max_completion_tokens": 8, "max_prompt_tokens": 256}
JOBS: dict[str, Callable[[str, str], object]] = {
    "read": lambda data, out: upweight.read(data),
    "inspect": lambda data, out: inspect(InspectSettings(data=data, tokenizer="model")),
    "tokenize": lambda data, out: upweight.tokenize(data, model="model", max_prompt_tokens=10**5),
    "train": lambda data, out: upweight.train(method="sft", data=data, out=out, steps=1, **SMALL),
    "generate": lambda data, out: upweight.generate(data=data, out=out, **SMALL),
    "evaluate": lambda data, out: upweight.evaluate(data=data, out=out, reward="token_f1", **SMALL),
    "score": lambda data, out: upweight.score(data, out=out, reward="hf:scorer", device="cpu"),
}

Rows = list[dict[str, Any]]


class Cost(NamedTuple):
    """Of one job."""

    seconds: float
    memory: int
    """Bytes above what the process had before."""
    disk: int
    refusal: str


def write_models() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_labels": 1}
    kinds = transformers.LlamaForCausalLM, transformers.LlamaForSequenceClassification
    for name, kind, positions in zip(("model", "scorer"), kinds, (2**17, 512), strict=True):
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": positions}
        kind(transformers.LlamaConfig(num_hidden_layers=1, **shape, **sizes)).save_pretrained(name)
        tokenizer.save_pretrained(name)


def turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def talk(exchanges: int, **fields: Any) -> Rows:
    messages = []
    for n in range(exchanges):
        messages += [turn("user", f"What follows {n}?"), turn("assistant", f"{n + 1}.", **fields)]
    return [{"messages": messages}]


def answers(count: int) -> Rows:
    texts = (f"Here is story {n}, which is about as long as the others." for n in range(count))
    return [{"prompt": "Tell a story.", "completion": text} for text in texts]


def huge_texts(characters: int) -> Iterator[tuple[str, Rows]]:
    text = "one two three four. " * (characters // 20)
    yield "prompt", [{"prompt": text, "completion": "Yes."}]
    yield "answer", [{"prompt": "Count.", "completion": text}]
    for role in ("user", "tool"):
        said = [turn("user", "Look."), turn("assistant", "Where?"), turn(role, text)]
        yield f"{role} turn", [{"messages": [*said, turn("assistant", "Yes.")]}]


def write(rows: Rows, kind: str = "jsonl") -> str:
    path = Path(f"data.{kind}")
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def run(job: str, data: str) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        start, refusal = time.process_time(), ""
        try:
            JOBS[job](data, f"{folder}/out")
        except UserError as error:
            refusal = str(error)
        seconds = time.process_time() - start
        memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return Cost(seconds, memory, disk, refusal)


def measure(job: str, data: str) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run, job, data).result()


def grows_linearly(name: str, make: Callable[[int], Rows], size: int, jobs: str) -> bool:
    passed = True
    for job in jobs.split():
        small, large = (measure(job, write(make(count))) for count in (size, 10 * size))
        time_growth, disk_growth = large.seconds / small.seconds, large.disk / (small.disk or 1)
        passed &= max(time_growth, disk_growth) <= ALLOWED_GROWTH and not large.refusal
        print(
            f"{name:13} {job:9} {small.seconds:6.2f} s to {large.seconds:6.2f} s "
            f"({time_growth:4.1f}x), {large.disk / 1e6:6.2f} MB written ({disk_growth:4.1f}x) "
            f"{large.refusal[:60]}",
            flush=True,
        )
    return passed


def is_bounded(name: str, data: str, jobs: str) -> bool:
    passed = True
    for job in jobs.split():
        cost = measure(job, data)
        passed &= cost.seconds <= ALLOWED_SECONDS and cost.memory <= ALLOWED_BYTES
        memory = f"{cost.memory / 1e6:5.0f} MB"
        print(f"{name:25} {job:9} {cost.seconds:6.2f} s {memory} {cost.refusal[:60]}", flush=True)
    return passed


def checks(parts: list[str], size: int) -> Iterator[bool]:
    if "turns" in parts:
        yield grows_linearly("turns", talk, size, "read inspect tokenize train generate score")
        yield grows_linearly("scored turns", lambda n: talk(n, rating=5), size, "read train")
    if "answers" in parts:
        yield grows_linearly("answers", answers, size, "read inspect train generate evaluate score")
    for characters in HUGE if "texts" in parts else ():
        for name, rows in huge_texts(characters):
            title = f"{characters // 10**6} MB {name}"
            yield is_bounded(title, write(rows), "inspect train generate evaluate score")
            for kind in ("csv", "parquet") if name == "prompt" else ():
                yield is_bounded(f"{title}, {kind}", write(rows, kind), "read")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["turns", "answers", "texts"])
    parser.add_argument("--size", type=int, default=300, help="the smaller number")
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_models()
        for job in JOBS:  # Whatever is imported late is no part of the cost.
            run(job, write(answers(2)))
        sys.exit(not all([*checks(arguments.parts, arguments.size)]))


if __name__ == "__main__":
    main()
