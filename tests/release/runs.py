"""The training runs that are pinned, and what is read from a run's folder."""

import json
from pathlib import Path

import yaml
from safetensors.torch import load_file

import upweight

CPU = {"device": "cpu", "dtype": "float32"}
NICE = "inputs/rewards.py:nice"
STOPPED_AFTER = 3
"""Updates of a half-done run: between validations, and within a rollout or a round."""

COMMON = CPU | {
    "model": "inputs/llama",
    "val": "inputs/val.jsonl",
    "test": "inputs/test.jsonl",
    "max_completion_tokens": 6,
    "steps": 6,
    "eval_every": 2,
    "batch_size": 4,
    "lr": 0.02,
    "lora_rank": 2,
    "seed": 3,
    # With the usual 1e-8, Adam makes a full step of a gradient that is only rounding.
    "adam_epsilon": 1e-4,
}
_FULL = {"lora_rank": 0, "lr": 0.005}
_T5, _GPT2 = {"model": "inputs/t5"}, {"model": "inputs/gpt2"}
_LOGS = {"data": "inputs/logs.jsonl", "reward": NICE}
_SINGLES = {"data": "inputs/singles.jsonl", "reward": NICE}
_CHATS = {"data": "inputs/chats.jsonl", "val": None, "test": None, "reward": NICE}
_PAIRS = {"data": "inputs/pairs.jsonl", "val": "inputs/val_pairs.jsonl", "test": None}
_PROMPTS = {"data": "inputs/prompts.jsonl", "reward": NICE}
_BARE = CPU | {"model": "inputs/llama", "data": "inputs/logs.jsonl"}
_QUICK_FIT = {"value_epochs": 2}
SENTENCES = ["inputs/rewards.py:each_sentence,weight=0.5", NICE]
_OFFLINE = ("nll", "wbc", "r_gold", "r_lol")
_ADVANTAGE = ("a_lol", "a_lol_ref_free", "a_lol_seq", "a_lol_kl")


def _run(method, *layers, **settings):
    return COMMON | {"method": method} | {k: v for one in layers for k, v in one.items()} | settings


RUNS = {
    # Each method with its own defaults.
    **{method: _run(method, _LOGS) for method in (*_OFFLINE, *_ADVANTAGE, "a_reg")},
    "dpo": _run("dpo", _PAIRS),
    "pro": _run("pro", _LOGS),
    "reward_model": _run("reward_model", _PAIRS),
    **{method: _run(method, _PROMPTS) for method in ("ppo", "grpo", "rloo")},
    "rounds": _run("a_reg", _PROMPTS, rounds=3),
    "auto_logs": _run("auto", _LOGS, lr=None, lora_rank=None),
    "auto_pairs": _run("auto", _PAIRS),
    "auto_prompts": _run("auto", _PROMPTS),
    "auto_texts": _run("auto", data="inputs/texts.jsonl", steps=None, eval_every=None),
    # The defaults that COMMON hides.
    "defaults_lora": _BARE | {"method": "a_reg"},
    "defaults_full": _BARE | {"method": "nll", "lora_rank": 0},
    # Other models, data and settings.
    "sft_chat": _run("sft", _CHATS, steps=None, epochs=0.5, schedule="cosine", warmup_steps=2),
    "a_lol_t5_full": _run(
        "a_lol", _SINGLES, _T5, _FULL, _QUICK_FIT, value_source="logs", clip=0.05, kl_weight=0.1
    ),
    "a_lol_refresh": _run(
        "a_lol", _LOGS, _GPT2, _QUICK_FIT, refresh_threshold=0, kl_weight=0.1, kl_estimator="mse"
    ),
    "a_reg_chat_full": _run("a_reg", _CHATS, _FULL, weight_decay=0.1),
    "rounds_a_lol_full": _run("a_lol", _LOGS, _FULL, rounds=2, steps=8, rollout_size=6),
    "dpo_t5_full": _run("dpo", _PAIRS, _T5, _FULL, beta=0.5),
    "dpo_free": _run("dpo", _LOGS, _GPT2, reference_free=True),
    "pro_full": _run("pro", _PAIRS, _GPT2, _FULL, sft_weight=0.3),
    "regression_full": _run(
        "reward_model", _FULL, data="inputs/logs.jsonl", reward_loss="regression", test=None
    ),
    "ppo_sentences": _run(
        "ppo", _PROMPTS, _GPT2, reward=SENTENCES, rollout_size=8, gamma=0.9, adaptive_kl=0.01
    )
    | {"adaptive_kl_horizon": 20, "value_clip": 0.02},
    "ppo_t5_full": _run("ppo", _PROMPTS, _T5, _FULL, critic="separate", rollout_size=4, samples=2),
    "grpo_chat_full": _run(
        "grpo", _CHATS, _FULL, samples=3, rollout_epochs=2, kl_weight=0.1, clip=0.05
    ),
    "rloo_t5": _run(
        "rloo", _PROMPTS, _T5, samples=3, rollout_size=8, rollout_epochs=2, temperature=0.8, top_k=9
    ),
    "rloo_full": _run("rloo", _PROMPTS, _GPT2, _FULL, samples=2, rollout_epochs=2, stop="."),
}
STORED = (
    *("a_lol", "a_lol_t5_full", "a_lol_refresh", "a_reg", "a_reg_chat_full"),
    *("rounds", "rounds_a_lol_full", "auto_prompts", "dpo", "dpo_t5_full", "pro", "pro_full"),
    *("reward_model", "regression_full", "ppo", "ppo_sentences", "ppo_t5_full"),
    *("grpo", "grpo_chat_full", "rloo_t5", "rloo_full"),
)
"""Those that are kept whole, as finished/NAME and half/NAME."""


def train(name, out, **changes):
    # The best model may be an early one, so the last is kept too.
    settings = RUNS[name] | {"keep_models": name in STORED} | changes
    return upweight.train(out=out, **{k: v for k, v in settings.items() if v is not None})


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def summary_of(run):
    """Without the warning on cut-off answers. The release cut them too, but did not say so."""
    warnings = [one for one in run.summary["warnings"] if "are being cut" not in one]
    return run.summary | {"warnings": warnings}


def outcome(folder):
    """What a program can read from a finished run."""
    run = upweight.Run(Path(folder))
    settings = yaml.safe_load(run.config.read_bytes())
    del settings["out"]
    summary = summary_of(run)
    summary["model"] = str(Path(summary["model"]).absolute())  # Relative, until a run resumes.
    metrics = rows(run.path / "metrics.jsonl")
    if settings["method"] == "dpo" and not settings["reference_free"]:
        # While the policy is its reference every pair is a tie, which rounding decides.
        for figures in (*metrics[:2], summary["before"]):
            figures |= dict.fromkeys(figures.keys() & {"accuracy", "val/accuracy"}, "tied")
    return {"metrics": metrics, "summary": summary, "settings": settings}


def last_model(folder):
    return Path(folder, "checkpoints", f"model-{upweight.Run(Path(folder)).summary['steps']}")


def weights(folder):
    """Of the best model and the last, each with its critic."""
    models = (Path(folder, "model"), last_model(folder))
    assert all(any(model.glob("*.safetensors")) for model in models)
    return {
        str(path.relative_to(folder)): {k: v.flatten().tolist() for k, v in load_file(path).items()}
        for model in models
        for path in model.rglob("*.safetensors")
    }
