"""Bringing forward the runs of releases 0.1 and 0.2, which stored no plan.

Both called themselves 0.1.0. Only the second has `data_version` in its config.yaml. No other file
knows of either.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from upweight.data.records import Example, Group
from upweight.data.splits import Splits, hold_out, prompt_id
from upweight.evaluation.trained_prompts import is_among
from upweight.methods.config import TrainConfig
from upweight.methods.registry import refused_keys, registered
from upweight.planning.splits import Sources
from upweight.run import Run
from upweight.settings.stored import model_folder
from upweight.settings.train import TrainSettings
from upweight.settings.yaml_files import read_yaml

READ_DIFFERENTLY = (
    "The data no longer reads as it did when this run began, under an earlier release. The run "
    "kept its weights, but its rows were weighed and validated anew, and a test prompt may have "
    "been trained on."
)
_RETIRED = ("data_version", "loading_version")
_CURRENT_CHECKPOINT = 4
_LORA_LAYER = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)*\.lora_(?:embedding_)?A\.")


def current_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's config.yaml, with what the run did by default spelt out."""
    settings = {key: value for key, value in config.items() if key not in _RETIRED}
    is_first = "turns" not in config or config.get("data_version") == 1
    method = registered().get(str(config.get("method")))
    if not (method and (is_first or "data_version" in config)):
        return settings
    if is_first:
        settings["turns"] = config.get("turns") or "last"
    if not (config.get("steps") or config.get("epochs")):
        settings["epochs"] = 1
    settings |= {"imitate": "all", "corrected_column": "none", "group_baseline": False}
    refused = refused_keys(method, config.get("rounds"))
    return {key: value for key, value in settings.items() if key not in refused}


def with_trained_layers(settings: dict[str, Any], run: Run) -> dict[str, Any]:
    """The first release gave LoRA to fewer layers of a mixture of experts."""
    is_continued = Path(model_folder(settings["model"]), "adapter_config.json").exists()
    # Another model as the critic takes the same targets, and may name its layers otherwise.
    has_other_critic = settings.get("critic", "shared") not in ("shared", "separate")
    is_settled = settings.get("lora_targets") or is_continued or has_other_critic
    if is_settled or _version(run, "loading_version") > 1:
        return settings
    with suppress(OSError, SafetensorError):
        with safe_open(run.path / "checkpoints" / "weights-0.safetensors", "numpy") as file:
            found = filter(None, map(_LORA_LAYER.match, file.keys()))
        return settings | {"lora_targets": sorted({layer[1] for layer in found})}
    return settings


def split_sizes(run: Run) -> dict[str, int]:
    """In prompts. Empty if run.json has none."""
    return {name: split["prompts"] for name, split in _recorded(run).items()}


def likely_splits(
    run: Run, sources: Sources, settings: TrainSettings, earlier: Container[bytes]
) -> list[Splits]:
    """Drawn again, in the sizes that run.json records. Either val or test may have come first."""
    by_id, sizes = _version(run, "data_version") > 1, split_sizes(run)
    seed, limit = settings.seed, settings.eval_prompts
    avoid = {prompt_id(one) for one in sources.data.examples if is_among(one, earlier)}
    identify = prompt_id if by_id else lambda example: example.key

    def drawn(examples: Sequence[Example], size: int) -> tuple[list[Example], list[Example]]:
        def held(count: int) -> tuple[list[Example], list[Example]]:
            return hold_out(examples, count, seed, by_id, avoid)

        # A prompt may have several spellings, which were drawn together.
        return held(bisect_right(range(size + 1), size, key=lambda n: len(held(n)[1])) - 1)

    def divided(*order: str) -> Splits:
        train, held = sources.data.examples, {}
        for name in order:
            if (own := sources.by_key.get(name)) is None:
                train, own = drawn(train, sizes.get(name, 0))
            held[name] = own
        test = hold_out(held["test"], limit, seed, by_id)[1]
        tested = set(map(identify, test))
        val = [one for one in held["val"] if identify(one) not in tested]
        if held["val"] and not val:
            test, val = hold_out(test, len(tested) // 2, seed, by_id)
        val = hold_out(val, limit, seed + 1, by_id)[1]
        if settings.train_prompts:
            train = hold_out(train, settings.train_prompts, seed)[1]
        return Splits(train, val, test, sources.data.reward_kind)

    return [divided("val", "test"), divided("test", "val")]


def began_with(run: Run, splits: Splits) -> bool:
    """Whether these give the digests in run.json."""
    recorded = {name: split["digest"] for name, split in _recorded(run).items()}
    return recorded == {name: _digest(examples) for name, examples in splits.by_name.items()}


def select_of(run: Run, settings: TrainConfig, otherwise: list[str]) -> list[str]:
    """`otherwise` is what would choose the model if ratings did not."""
    could_be = settings.definition.source.follows_ratings() and not settings.select
    was = could_be and any("val/agreement" in row for row in run.metrics)
    return ["agreement"] if was else otherwise


def current_state(saved: dict[str, Any], warnings: Container[str]) -> dict[str, Any]:
    """A checkpoint's state. Where the plan warns that the rows differ, less what they index."""
    if saved["format_version"] >= _CURRENT_CHECKPOINT:
        return saved
    saved = _from_version_1(saved) if saved["format_version"] == 1 else saved
    saved["rewards"] = [*saved["rewards"], *(0, 0, 0, 0, {})[len(saved["rewards"]) :]]
    loader = saved["loader"]
    if "kl" in loader:
        loader.setdefault("rollout", [False, loader["kl"]["weight"]])
    if "rounds" in loader:
        loader["rounds"].setdefault("episodes", _bytes(b"[]"))
    if READ_DIFFERENTLY in warnings:
        trainer = saved["trainer"]
        trainer |= {"best_step": trainer["global_step"], "best_score": None, "validated_step": None}
        if "rounds" in loader:
            rounds = {name: column[:0] for name, column in loader["rounds"].items()}
            loader |= {"weights": {}, "rounds": rounds | {"episodes": _bytes(b"[]")}}
        if "unscored" in loader:
            loader["unscored"] = []
    return saved


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 2 renamed some keys, and gave sampled completions their loss masks."""
    import torch

    from upweight.training.experience import Experience

    def experience(prompt: Any, ids: Any, logprobs: Any, rewards: Any, **same: Any) -> Any:
        own = {"sampled_logprobs": logprobs, "token_rewards": rewards}
        return Experience(Group(prompt, [ids]), rewards=rewards.sum()[None], **own, **same).stored()

    trainer, loader = saved.pop("standing"), saved.pop("method")
    trainer |= {"global_step": trainer.pop("step"), "best_score": trainer.pop("best_merit")}
    if "rounds" in loader:
        loader["reference_score"] = loader.pop("reference_merit", None)
        rounds = loader["rounds"]
        rounds["loss_mask"] = torch.ones_like(rounds["ids"], dtype=torch.bool)
        rounds["stopped"] = torch.ones_like(rounds["rewards"], dtype=torch.bool)  # not read again
    if "groups" in loader:
        loader["groups"] = [[experience(**one) for one in group] for group in loader["groups"]]
    return saved | {"trainer": trainer, "rewards": loader.pop("rewards"), "loader": loader}


def _bytes(content: bytes) -> Any:
    import torch

    return torch.tensor(list(content), dtype=torch.uint8)


def _version(run: Run, key: str) -> int:
    config = read_yaml(run.config)
    return config.get(key, 2 if "turns" in config else 1)


def _recorded(run: Run) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((run.path / "run.json").read_bytes())["data"])
    return {}


def _digest(examples: Sequence[Example]) -> str:
    def pieces() -> Iterator[str]:
        yield "\0"
        for example in examples:
            yield ascii(example)
            yield from (ascii(one.turns) for one in example.completions if one.turns)
        yield "\0\0"

    contents = xxhash.xxh3_128()
    for piece in pieces():
        contents.update(piece.encode())
    return contents.hexdigest()
