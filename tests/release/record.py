"""Record fixtures/ by running the release. From the repository's root:

    git worktree add ../release 3a809ac
    PYTHONPATH=../release/src:tests OMP_NUM_THREADS=1 .venv/bin/python -m release.record

Only this file may reach into upweight's modules, since it never runs on any later code.
"""

import inspect
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import zlib
from contextlib import chdir, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch

from release import inputs, runs, stored, surface, uses

import upweight

RELEASE = "3a809ac"


def main():
    source = Path(upweight.__file__).parent
    subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=source, check=True)
    stored.FIXTURES.mkdir(exist_ok=True)
    with workplace() as work:
        inputs.write(Path("inputs"))
        save("runs", {name: record_run(name) for name in runs.RUNS})
        record_stages()
        record_results()
        record_partial_scores()
        unaltered = {kind: record_cache(kind) for kind in uses.CACHED}
        record_judges()
        stored.pack(work)
    seen = {}
    for name, use in uses.USES.items():
        with workplace():
            seen[name] = stored.portable(use())
    for kind, result in unaltered.items():
        altered = seen[f"cache-{kind}"]["result"]
        assert any(stored.differences(result, altered)), f"The {kind} cache would go unnoticed."
    save("uses", seen)
    with workplace():
        stored.unpack()
        save("exports", {name: describe_export(name) for name in upweight.__all__})
        save("flags", describe_flags())
        save("keywords", describe_keywords())


@contextmanager
def workplace():
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "work").resolve()
        work.mkdir()
        with chdir(work), patch.dict(os.environ, XDG_CACHE_HOME=str(work / "home")):
            yield work


def save(name, values):
    """One line for each part of each case, which keeps the file short and its changes legible."""
    cases = [
        f"{json.dumps(case)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in parts.items())
        + "\n}"
        for case, parts in stored.portable(values).items()
    ]
    (stored.FIXTURES / f"{name}.json").write_text("{\n" + ",\n".join(cases) + "\n}\n")


def record_run(name):
    if name not in runs.STORED:
        return runs.outcome(runs.train(name, f"../{name}"))
    with interrupted(f"half/{name}"):
        runs.train(name, f"half/{name}")
    return runs.outcome(runs.train(name, f"finished/{name}"))


@contextmanager
def interrupted(folder):
    """Press Ctrl-C during one update of the run in `folder`."""
    from upweight.training.loop import Loop

    apply = Loop._apply

    def apply_and_signal(loop, update):
        is_chosen = Path(loop._settings.out).absolute() == Path(folder).absolute()
        if is_chosen and loop.standing.step + 1 == runs.STOPPED_AFTER:
            signal.raise_signal(signal.SIGINT)
        return apply(loop, update)

    try:
        with patch.object(Loop, "_apply", apply_and_signal):
            yield
    except KeyboardInterrupt:
        return
    raise AssertionError(f"{folder} ran to its end")


def record_stages():
    uses.train_stages("stages/finished")
    with interrupted("stages/half/tuned-1"):
        uses.train_stages("stages/half")


def record_results():
    uses.scored(runs.SENTENCES, "scored.jsonl", "inputs/logs.jsonl")
    upweight.evaluate(model="finished/dpo", reward=runs.NICE, out="evaluated", **uses.PROMPTS)


def record_partial_scores():
    """Stop `score` after three rows, whose rewards are negated to tell them from new ones."""
    from upweight.pipelines import score

    stopping = patch.object(score.Rewards, "require_healthy", side_effect=[None, KeyboardInterrupt])
    with suppress(KeyboardInterrupt), patch.object(score, "CHUNK_ROWS", 3), stopping:
        uses.scored(runs.NICE, "partial/scored.jsonl")
    (file,) = Path("partial").glob("*.partial")
    file.write_text(file.read_text().replace('"reward": ', '"reward": -'))


def clear_results():
    for path in Path().glob("new*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def record_cache(kind):
    """Fill a cache with altered values of one kind. Returns the result without that cache."""
    from upweight.cache import Cache

    def halved(value):
        return [halved(item) for item in value] if isinstance(value, list) else value / 2

    def shortened(answers):
        return [(ids[:2], stopped) for ids, stopped in answers]

    maker, alter = {
        "logprobs": ("models.reference", halved),
        "baseline": ("methods.baseline", halved),
        "answers": ("models.answers", shortened),
        "classifier": ("rewards.runner", halved),
        "function": ("rewards.functions", halved),
        "local": ("judges.judge", halved),
    }[kind.partition("_")[0]]
    fetch, write = Cache.fetch, Cache.write

    def fetch_altered(cache, items, key, compute):
        if key.__module__ != f"upweight.{maker}":
            return fetch(cache, items, key, compute)
        return fetch(cache, items, key, lambda missing: list(map(alter, compute(missing))))

    def write_altered(cache, replies):
        write(cache, {k: one | {"scores": alter(one["scores"])} for k, one in replies.items()})

    unaltered = stored.portable(uses.CACHED[kind](cache_dir="new-cache"))
    clear_results()
    with patch.object(Cache, "fetch", fetch_altered), patch.object(Cache, "write", write_altered):
        uses.CACHED[kind](cache_dir=f"caches/{kind}")
    clear_results()
    return unaltered


def reply_to(request):
    """Every task's field, made up from the request so that replies differ."""
    texts = [request.get(key) for key in ("question", "answer", "sentences", "answer_A")]
    number = zlib.crc32(json.dumps(texts).encode())
    return {
        "score": number % 11 / 10,
        "scores": [(number + i) % 11 / 10 for i, _ in enumerate(request.get("sentences", ()))],
        "winner": ("A", "B", "tie")[number % 3],
        "correction": f"{request.get('answer')} great",
    }


class MockJudge(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps(reply_to(json.loads(asked["messages"][-1]["content"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())


def record_judges():
    with HTTPServer(("127.0.0.1", 0), MockJudge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        Path("server.txt").write_text(url)
        for task in uses.TASKS:
            uses.ask_judge(url, task, judge_model="mock", judge_concurrency=1)
        server.shutdown()
    clear_results()

    settings = {"judge_timeout": 0.01, "cache_dir": "caches/handoff"}
    for task in uses.TASKS:
        with suppress(upweight.UserError):  # It posts a round, and gives up waiting.
            uses.ask_judge("folder:handoff", task, **settings)
        posted = max(Path("handoff").glob("round-*"))
        replies = [{"id": r["id"], **reply_to(r)} for r in runs.rows(posted / "requests.jsonl")]
        (posted / "replies.jsonl").write_text("".join(json.dumps(r) + "\n" for r in replies))
        uses.ask_judge("folder:handoff", task, **settings)
    with suppress(upweight.UserError):
        uses.ask_waiting()
    clear_results()


def describe_export(name):
    export, found = getattr(upweight, name), {}
    if inspect.isclass(export):
        bases = [base.__name__ for base in export.__mro__]
        found = {"attributes": surface.attributes(export), "bases": bases}
    if export is not upweight.UserError:  # An exception has no signature.
        found["parameters"] = surface.parameters(export)
    return found


def describe_flags():
    """For each command, lines that between them hold every argument in every spelling."""
    from upweight.cli.app import _COMMANDS, app

    found = {}
    for command in _COMMANDS:
        placed, named, flags, negated = [], [], [], []
        for argument in app[command].assemble_argument_collection():
            kind = argument.field_info.kind
            if kind in (kind.VAR_POSITIONAL, kind.POSITIONAL_OR_KEYWORD):
                placed += ["1"] * (1 + (kind is kind.VAR_POSITIONAL))
                named += [f"{name} 1" for name in argument.names if name.startswith("-")]
                continue
            values = (
                " 1" * (argument.hint is not bool) * (1 + bool(argument.parameter.consume_multiple))
            )
            negated += argument.negatives
            flags += [name + values for name in argument.names if name not in argument.negatives]
        lines = {
            "by_position": placed + flags,
            "by_name": named,
            "negated": negated and placed + negated,
        }
        found[command] = {form: " ".join(words) for form, words in lines.items() if words}
    return found


def describe_keywords():
    """For each function: all its keywords at their defaults, and every choice that it accepts."""
    from upweight.cli.flags import _leaves
    from upweight.settings import commands, data, judges, recipes, rewards, train
    from upweight.tasks.registry import TASKS

    kinds = {
        "train": train.TrainSettings,
        "score": rewards.ScoreSettings,
        "generate": commands.GenerateSettings,
        "evaluate": commands.EvaluateSettings,
        "correct": judges.CorrectSettings,
        "compare": judges.CompareSettings,
        "read": data.ReadSettings,
        "load_policy": commands.LoadSettings,
    }
    found = {}
    for function, kind in kinds.items():
        optional = {k: f for k, f in kind.model_fields.items() if not f.is_required()}
        defaults = {
            k: f.default for k, f in optional.items() if k not in surface.REQUIRED[function]
        }
        assert not surface.refusal(function, defaults), surface.refusal(function, defaults)
        choices = [
            {key: leaf}
            for key, field in optional.items()
            for leaf in _leaves(field.annotation)
            if isinstance(leaf, str)
        ]
        if function == "train":
            choices += [{"task": task} for task in TASKS]
            choices += [{"recipe": name, "dry_run": True} for name in recipes.shipped_recipes()]
        if function == "score":
            choices += [
                {
                    "reward": {"use": use}
                    | {k: _REWARD_OPTIONS[k] for k in (*rewards._ALWAYS[1:], *options)}
                }
                for use, options in rewards._BUILT_IN_OPTIONS.items()
            ]
        accepted = [accepted_form(function, choice) for choice in choices]
        found[function] = {"defaults": defaults, "accepted": accepted}
    return found


_REWARD_OPTIONS = {
    **{"name": "x", "weight": 2, "train": True, "sentences": True, "neutral": 0.1},
    **{"model": "inputs/llama", "template": "{prompt}", "pair_template": "{completion}"},
    **{"max_tokens": 8, "dtype": "float32", "label": 0, "output": "logit", "column": "gold"},
    **{"corpus": "inputs/logs.jsonl", "min_terms": 2, "pattern": "a", "unit": "words", "target": 3},
}


def accepted_form(function, choice):
    """The choice, with a method that takes it if it needs one."""
    contexts = [{}]
    if function == "train" and "recipe" not in choice:
        contexts = [
            {"method": "a_lol"},
            {"method": "ppo"},
            {"method": "reward_model", "reward": []},
        ]
    forms = (context | choice for context in contexts)
    return next(form for form in forms if not surface.refusal(function, form))


if __name__ == "__main__":
    main()
