"""What users do with what the release stored.

Each use unpacks its files and returns what it saw. record.py runs it on the release, and the tests
run it on today's code.
"""

import csv
import shlex
import shutil
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from json import loads
from pathlib import Path

import yaml
from release import runs
from release.runs import CPU, NICE, rows, summary_of
from release.stored import unpack
from safetensors.torch import load_file

import upweight
from upweight.cli.app import main

GROUPS = [([11, 12, 14], [[3, 6, 10, 0], [5]]), ([13], [[7, 4, 0]])]
PROMPTS = CPU | {"data": "inputs/test.jsonl"}
ANSWERS = "inputs/val.jsonl"
RUBRIC = "0 bad: it is dull.\n1 good: it is fun."
LOCAL_JUDGE = "hf:inputs/llama"
STAGES = ("problems", "sft", "drafts-1", "tuned-1", "drafts-2", "tuned-2", "exam")


def cli(line):
    with redirect_stdout(StringIO()) as printed:
        main(shlex.split(line))
    return printed.getvalue()


def fields(record, *names):
    return record and {name: getattr(record, name) for name in names}


def examples(data, **settings):
    answer = ("text", "reward", "rejected", "components", "columns", "ranking", "sentences")
    return [
        fields(example, "prompt", "columns", "gold", "key")
        | {"completions": [fields(one, *answer) for one in example.completions]}
        for example in upweight.read(data, **settings)
    ]


def logprobs(model):
    return [row.tolist() for row in upweight.load_policy(model, **CPU).logprobs(GROUPS)]


def scored(reward, out="scored.jsonl", data=ANSWERS, **settings):
    return rows(upweight.score(data, reward=reward, out=out, device="cpu", **settings))


def evaluation(run):
    files = {path.stem: rows(path) for path in (run.path / "outputs").glob("*.jsonl")}
    return {"summary": summary_of(run), "outputs": files, "has_report": run.report.is_file()}


def losses(name, out="new", **changes):
    run = runs.train(name, out, steps=2, keep_models=False, **changes)
    return [row["loss"] for row in rows(run.path / "metrics.jsonl") if "loss" in row]


# Finished runs.


def _policy(name):
    unpack(run := f"finished/{name}")
    return {"best": logprobs(run), "last": logprobs(runs.last_model(run))}


def _generate(name, **settings):
    unpack(run := f"finished/{name}")
    return {"rows": rows(upweight.generate(model=run, out="out.jsonl", **PROMPTS, **settings))}


def _export(name, flags=""):
    unpack(run := f"finished/{name}")
    cli(f"export {run} --out exported {flags}")
    shutil.rmtree(run)
    files = {str(path): path for path in Path("exported").rglob("*.safetensors")}
    sums = {
        file: {key: tensor.abs().sum().item() for key, tensor in load_file(path).items()}
        for file, path in files.items()
    }
    return {"tensors": sums}


def _evaluate(name):
    unpack(run := f"finished/{name}")
    return evaluation(upweight.evaluate(model=run, reward=NICE, out="out", **PROMPTS))


def _as_reward(name):
    unpack(run := f"finished/{name}")
    return {"rows": scored(f"hf:{run}")}


def _train_further(name, method):
    unpack(run := f"finished/{name}")
    return {"losses": losses(method, model=run, lora_rank=None)}


def _resume_finished():
    unpack(run := "finished/a_lol")
    return runs.outcome(upweight.train(out=run, resume=True))


def _config_as_recipe(name):
    unpack(config := f"finished/{name}/config.yaml")
    return runs.outcome(upweight.train(config, out="new"))


def _config_as_flags(name):
    unpack(config := f"finished/{name}/config.yaml")
    words = ["train"]
    for key, value in (yaml.safe_load(Path(config).read_bytes()) | {"out": "new"}).items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value not in (None, []):
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    cli(shlex.join(words))
    return runs.outcome("new")


# Comparisons.


def compared(comparison):
    interval, parts = ("mean", "low", "high"), ("before", "after", "gold", "rows")
    return fields(comparison, "figures", "components", "judge") | {
        "runs": [
            fields(run, "name", "shared_prompts")
            | {
                "difference": fields(run.difference, *interval),
                "has_note": bool(run.note),
                "summary": fields(run.results.summary, "method", "steps", "best_step"),
                "rows": {part: len(getattr(run.results, part)) for part in parts},
                "win_rate": fields(run.win_rate, "wins", "ties", "losses", "failures"),
                "rate": fields(run.win_rate and run.win_rate.rate, *interval),
            }
            for run in comparison.runs
        ]
    }


def table(folder):
    with Path(folder, "compare.csv").open(encoding="utf-8-sig") as file:
        return [{k: _cell(text) for k, text in row.items()} for row in csv.DictReader(file)]


def _cell(text):
    try:
        return float(text)
    except ValueError:
        return text


COMPARED = [*(f"finished/{name}" for name in runs.STORED), "evaluated"]


def _compare():
    unpack(*COMPARED)
    return compared(upweight.compare(COMPARED, "out")) | {"table": table("out")}


def _compare_with_a_new_run():
    unpack("finished/a_reg")
    return compared(upweight.compare(["finished/a_reg", runs.train("wbc", "new")]))


# Stages.


def train_stages(out):
    return upweight.train("inputs/stages.yaml", data="inputs/gsm8k", out=out)


def stages_outcome(out):
    seen = {}
    for stage in STAGES:
        if stage.startswith(("sft", "tuned")):
            seen[stage] = runs.outcome(Path(out, stage))
        else:
            seen[stage] = loads(Path(out, f"{stage}.settings.json").read_bytes())
    seen["drafts-2"]["rows"] = rows(f"{out}/drafts-2.jsonl")
    seen["exam"] |= evaluation(upweight.Run(Path(out, "exam")))
    return seen


def _stages(out, is_stored=True):
    unpack(*[out] * is_stored)
    done = {path: path.read_bytes() for path in Path(out).glob("*/summary.json")}
    last = train_stages(out)
    # A summary holds timings, so a stage that ran again would differ.
    kept = sorted(str(path) for path, content in done.items() if path.read_bytes() == content)
    return {"returned": str(last), "kept": kept, **stages_outcome(out)}


# Data.


def _scored_data():
    unpack("scored.jsonl")
    scores = scored(runs.SENTENCES, "again.jsonl", "inputs/logs.jsonl")
    return {
        "examples": examples("scored.jsonl"),
        "losses": losses("a_reg", data="scored.jsonl", reward=None),
        "scored_again": scores,
    }


def _partly_scored_data():
    unpack("partial")
    return {"rows": scored(NICE, "partial/scored.jsonl")}


def _prepared_data():
    unpack("stages/finished/problems")
    cli("prepare gsm8k inputs/gsm8k --out again")
    splits = ("train", "val", "test")
    return {
        **{split: examples("stages/finished/problems", split=split) for split in splits},
        "prepared_again": {split: rows(f"again/{split}.jsonl") for split in splits},
        "manifest": yaml.safe_load(Path("again/prepared.yaml").read_bytes()),
    }


def _generated_data():
    unpack(drafts := "stages/finished/drafts-1.jsonl")
    return {"examples": examples(drafts)}


def _inspect():
    unpack()
    return loads(cli("inspect inputs/logs.jsonl --json"))


# Python's own objects.


def _objects():
    unpack("finished/dpo", "half/dpo")
    finished, half = upweight.Run.at("finished/dpo"), upweight.Run(Path("half/dpo"))
    names = ("path", "model", "report", "config", "begun", "finished")
    policy = upweight.load_policy(finished, **CPU)
    return {
        "runs": [fields(run, *names) for run in (finished, half)],
        "ids": policy.tokenizer.encode("the film was good"),
        "model_type": policy.model.config.model_type,
        "tempered": [row.tolist() for row in policy.logprobs(GROUPS, temperature=0.5)],
        "sentences": upweight.split_sentences("Dr. Lee paid 3.50. Was it good?\n1. Yes"),
        "chats": examples("inputs/chats.jsonl")[:3],
        "pairs": examples("inputs/pairs.jsonl")[:3],
    }


def _reward_arguments():
    unpack()
    calls = []

    def reward(trainer_state, log_metric, log_extra, **given):
        log_metric("name", 1.0)
        log_extra("name", given["completions"])
        calls.append(given)
        return [0.5] * len(given["completions"])

    settings = {"model": "inputs/llama", "max_completion_tokens": 3, **PROMPTS}
    upweight.evaluate(reward=reward, out="new", **settings)
    return calls[0]


# Caches. record.py alters the values of one kind in each, so a result shows where it came from.


def _answers(cache_dir):
    settings = {"model": "inputs/gpt2", "max_completion_tokens": 5, "reward": NICE, **PROMPTS}
    return evaluation(upweight.evaluate(out="new", cache_dir=cache_dir, **settings))["outputs"]


def _scores(reward, cache_dir):
    return scored(reward, "new.jsonl", cache_dir=cache_dir)


CACHED = {
    "logprobs": partial(losses, "dpo"),
    "logprobs_t5_full": partial(losses, "dpo_t5_full"),
    "logprobs_plain": partial(losses, "r_lol", engine="plain"),
    "baseline_from_answers": partial(losses, "a_lol"),
    "baseline_from_logs": partial(losses, "a_lol_t5_full"),
    "answers": _answers,
    # Not an adapter: its key is of the merged weights, which each CPU type rounds differently.
    "classifier": partial(_scores, "hf:finished/regression_full"),
    "function": partial(_scores, f"{NICE},cache=true"),
    "local_judge": partial(_scores, {"use": f"judge:{LOCAL_JUDGE}", "rubric": RUBRIC}),
}


def _cached(kind):
    unpack(folder := f"caches/{kind}", "finished/regression_full")
    return {"result": CACHED[kind](cache_dir=folder)}


# Judges.

JUDGED = ["finished/a_reg", "finished/ppo"]


def ask_judge(judge, task, **settings):
    """One of the four tasks that a judge is given."""
    out = f"new-{task}.jsonl"
    if task == "pair":
        return compared(upweight.compare(JUDGED, judge=judge, **settings))["runs"]
    if task == "correction":
        return rows(upweight.correct(ANSWERS, teacher=judge, out=out, **settings))
    options = ",sentences=true,rubric=ares" if task == "sentences" else ""
    return scored(f"judge:{judge}{options}", out, **settings)


TASKS = ("answer", "sentences", "pair", "correction")


def _server_cache():
    """From the cache in the user's home. The server is long gone, and no call is allowed."""
    unpack("home", "server.txt", *JUDGED)
    settings = {"judge_model": "mock", "judge_max_calls": 0}
    return {task: ask_judge(Path("server.txt").read_text(), task, **settings) for task in TASKS}


def _handoff(*stored):
    """From the folder's replies, or from the cache once the rounds have been cleared away."""
    unpack(*stored, *JUDGED)
    rounds = sorted(Path("handoff").glob("round-*"))
    settings = {"judge_timeout": 0.01, "cache_dir": "caches/handoff"}
    seen = {task: ask_judge("folder:handoff", task, **settings) for task in TASKS}
    return seen | {"posted_anew": sorted(Path("handoff").glob("round-*")) != rounds}


def ask_waiting():
    reward = {"use": "judge:folder:waiting", "rubric": RUBRIC}
    return scored(reward, "new.jsonl", judge_timeout=0.01, cache_dir="new-cache")


def _waiting_handoff():
    unpack("waiting")
    cli(f"judge waiting --judge {LOCAL_JUDGE} --device cpu")
    return {"rows": ask_waiting(), "rounds": len(list(Path("waiting").glob("round-*")))}


_REWARD_MODELS = ("reward_model", "regression_full")
USES = {
    **{f"load-{n}": partial(_policy, n) for n in runs.STORED if n not in _REWARD_MODELS},
    **{f"reward-{name}": partial(_as_reward, name) for name in _REWARD_MODELS},
    "generate-greedy": partial(_generate, "rloo_full"),
    "generate-sampled": partial(_generate, "a_reg", samples=2, top_p=0.9, seed=1),
    "generate-beams": partial(_generate, "dpo_t5_full", beams=2),
    "export-adapter": partial(_export, "dpo"),
    "export-merged": partial(_export, "ppo", "--merge"),
    "export-critic": partial(_export, "ppo_t5_full"),
    "export-reward_model": partial(_export, "reward_model", "--merge"),
    "evaluate-lora": partial(_evaluate, "ppo_sentences"),
    "evaluate-full": partial(_evaluate, "pro_full"),
    "train_further-adapter": partial(_train_further, "a_reg", "dpo"),
    "train_further-critic": partial(_train_further, "ppo", "ppo"),
    "resume_finished": _resume_finished,
    "config_as_recipe": partial(_config_as_recipe, "ppo_sentences"),
    "config_as_flags": partial(_config_as_flags, "a_reg"),
    "compare": _compare,
    "compare-with_a_new_run": _compare_with_a_new_run,
    "stages-new": partial(_stages, "stages/finished", is_stored=False),
    "stages-finished": partial(_stages, "stages/finished"),
    "stages-half": partial(_stages, "stages/half"),
    "data-scored": _scored_data,
    "data-partly_scored": _partly_scored_data,
    "data-prepared": _prepared_data,
    "data-generated": _generated_data,
    "inspect": _inspect,
    "python-objects": _objects,
    "python-reward_arguments": _reward_arguments,
    **{f"cache-{kind}": partial(_cached, kind) for kind in CACHED},
    "judge-server_cache": _server_cache,
    "judge-handoff_replies": partial(_handoff, "handoff"),
    "judge-handoff_cache": partial(_handoff, "handoff/judge.json", "caches/handoff"),
    "judge-handoff_waiting": _waiting_handoff,
}
