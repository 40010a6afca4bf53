"""Store work with a release, for later code to open. From the repository's root:

    git worktree add ../release COMMIT
    PYTHONPATH=../release/src:tests OMP_NUM_THREADS=1 .venv/bin/python -m release.record COMMIT

It writes fixtures/COMMIT.tar.xz, and uses only what the release's manual shows.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path

import playing
import toy
from release import stored

import upweight

_CPU = {"device": "cpu", "dtype": "float32"}
_NICE = "inputs/rewards.py:nice"
_STOPPED_AFTER = 3
"""Updates of a half-done run: between validations, and within a rollout or a round."""

_COMMON = _CPU | {
    **{"model": "inputs/llama", "max_completion_tokens": 6, "lora_rank": 2, "seed": 3},
    **{"steps": 6, "eval_every": 2, "batch_size": 4, "lr": 0.02},
    # With the usual 1e-8, Adam makes a full step of a gradient that is only rounding.
    "adam_epsilon": 1e-4,
}
_FULL = {"lora_rank": 0, "lr": 0.005}
_RATED, _PAIRS = {"data": "inputs/rated.jsonl"}, {"data": "inputs/pairs.jsonl"}
_PROMPTS = {"data": "inputs/prompts.jsonl", "reward": _NICE, "test": "inputs/test.jsonl"}
_AGENT = {"model": "inputs/agent", "data": "inputs/tasks.jsonl", "max_completion_tokens": 24}
_RUNS = {
    "auto_rated": _RATED,
    "auto_prompts": _PROMPTS | {"batch_size": None},
    "sft_rated": _RATED | {"method": "sft"},
    "sft_chat_full": _FULL | {"method": "sft", "data": "inputs/chats.jsonl"},
    "a_lol": {"method": "a_lol", "data": "inputs/logs.jsonl", "reward": _NICE, "value_epochs": 2},
    "rounds": _PROMPTS | {"method": "a_reg", "rounds": 3},
    "dpo_t5": _PAIRS | {"method": "dpo", "model": "inputs/t5"},
    "kto": _RATED | {"method": "kto"},
    "simpo": _PAIRS | {"method": "simpo", "model": "inputs/gpt2"},
    "reward_model": _PAIRS | {"method": "reward_model"},
    "ppo": _PROMPTS | {"method": "ppo", "rollout_size": 8},
    "gspo": _PROMPTS | {"method": "gspo", "samples": 4, "rollout_epochs": 2},
    "distill": _PROMPTS | {"method": "distill", "teacher": "finished/sft_chat_full", "samples": 2},
    "episodes": _AGENT
    | {"method": "grpo", "environment": "inputs/counter.py:Counter", "samples": 4},
    "sharded": _PAIRS | _FULL | {"method": "dpo", "parallel": "fsdp"},
}
_COUNTER = '''\
class Counter:
    def reset(self, times, **row):
        self.times, self.count = times, 0

    def up(self) -> str:
        """Count."""
        self.count += 1
        return "#" * self.count

    def get_reward(self):
        return float(self.count == self.times)
'''


def record(release):
    source = Path(upweight.__file__).parent
    subprocess.run(["git", "diff", "--quiet", release, "--", "."], cwd=source, check=True)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["XDG_CACHE_HOME"] = str(Path("home").absolute())
        _write_inputs()
        for name, kind in product(_RUNS, ("finished", "half")):
            if name == "sharded":
                launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
                subprocess.run([sys.executable, *launch, __file__, name, kind], check=True)
            else:
                _train(name, kind)
        stages = {"recipe": "inputs/stages.yaml", "data": "inputs/gsm8k"}
        upweight.train(out="stages/finished", **stages)
        with suppress(_Stop):
            upweight.train(out="stages/half", callbacks=[_stop_in("stages/half/tuned-1")], **stages)
        asked = _CPU | {"data": "inputs/test.jsonl"}
        upweight.evaluate(model="finished/kto", reward=_NICE, out="evaluated", **asked)
        upweight.generate(model="finished/kto", out="generated.jsonl", **asked)
        upweight.score("inputs/logs.jsonl", reward=_NICE, out="scored.jsonl")
        upweight.compare(["finished/ppo", "finished/gspo"], "compared")
        for flags in ("adapter", "merged --merge"):
            line = f"-m upweight export finished/auto_rated --out exported/{flags}"
            subprocess.run([sys.executable, *line.split()], check=True)
        models = [*Path("finished").iterdir(), *Path("exported").iterdir()]
        outputs = {str(model): stored.outputs_of(model) for model in sorted(models)}
        Path("outputs.json").write_text(json.dumps(outputs))
        stored.pack(Path.cwd(), release)


class _Stop(upweight.UserError):
    """A run that meets it saves a checkpoint, and ends."""


def _stop_in(folder):
    def stop(row):
        if row["step"] == _STOPPED_AFTER and Path(folder, "metrics.jsonl").exists():
            raise _Stop("Stopped.")

    return stop


def _train(name, kind):
    settings = {key: value for key, value in (_COMMON | _RUNS[name]).items() if value is not None}
    with suppress(_Stop):
        out = f"{kind}/{name}"
        upweight.train(out=out, callbacks=[_stop_in(out)] * (kind == "half"), **settings)


def _write_inputs():
    """The first release's models and data, and what later features need."""
    stored.unpack("3a809ac")
    draws, words = random.Random(0), ["good", "great", "fun", "bad", "dull", "no"]
    rows = []
    for prompt in product(["the", "film", "plot", "was", "very"], repeat=3):
        for answer in (draws.choices(words, k=draws.randint(1, 4)) for _ in range(2)):
            stars = 1 + round(4 * sum(word in words[:3] for word in answer) / len(answer))
            rows.append(
                {"prompt": " ".join(prompt), "completion": " ".join(answer), "stars": stars}
            )
    toy.write("inputs/rated.jsonl", rows)
    toy.write("inputs/tasks.jsonl", playing.tasks())
    playing.save_agent(Path("inputs/agent"))
    Path("inputs/counter.py").write_text(_COUNTER)


if __name__ == "__main__":
    _train(*sys.argv[1:]) if "LOCAL_RANK" in os.environ else record(*sys.argv[1:])
