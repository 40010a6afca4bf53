"""Dividing a run's data into training, validation and test prompts."""

from collections.abc import Sequence

import xxhash

from upweight.data.reading import has_split, read_dataset
from upweight.data.records import Example
from upweight.data.splits import Splits, hold_out, prompt_key
from upweight.settings.train import TrainSettings

_HELD_SHARE = 0.1


def read_splits(settings: TrainSettings) -> tuple[Splits, list[str]]:
    """The splits, and lines that describe them. No test prompt is a validation prompt."""
    dataset = read_dataset(settings.data, settings)
    train, seed, limit = dataset.examples, settings.seed, settings.eval_prompts
    share = min(limit, max(1, int(_HELD_SHARE * _count(train))))

    def held(split: str, source: str | None, wanted: bool) -> list[Example]:
        nonlocal train
        if source == "none" or not (source or wanted):
            return []
        if source or has_split(settings.data, split):
            return read_dataset(source or settings.data, settings, split).examples
        train, examples = hold_out(train, min(share, _count(train) - 1), seed)
        return examples

    val = held("val", settings.val, wanted=True)
    has_verdict = bool(settings.reward or settings.metrics) or settings.family != "offline"
    test = held("test", settings.test, wanted=has_verdict)
    test = hold_out(test, limit, seed)[1]
    if apart := _without(val, test):
        val = apart
    elif val:  # The same prompts were given for both.
        test, val = hold_out(test, _count(test) // 2, seed)
    val = hold_out(val, limit, seed + 1)[1]
    if settings.train_prompts:
        train = hold_out(train, settings.train_prompts, seed)[1]
    lines = [
        f"Read {dataset.describe()}.",
        f"Prompts: {len(train):,} to train on, {len(val):,} to validate, {len(test):,} to test.",
    ]
    return Splits(train, val, test, rewards_are_logits=dataset.layout == "pro"), lines


def overlap_warnings(splits: Splits) -> list[str]:
    judged = splits.test or splits.val
    if seen := len(judged) - len(_without(judged, splits.train)):
        return [
            f"{seen} of the {len(judged)} held-out prompts are also in the training data, "
            "so the result may overstate how the model does on new prompts."
        ]
    return []


def splits_digest(splits: Splits) -> str:
    contents = xxhash.xxh3_128()
    for examples in (splits.train, splits.val, splits.test):
        contents.update(b"\0")
        for example in examples:
            contents.update(ascii(example).encode())
    return contents.hexdigest()


def held_out_split(source: str) -> str:
    """The split of a folder or hub data set that `generate` and `evaluate` read."""
    return next((split for split in ("test", "val") if has_split(source, split)), "train")


def _count(examples: Sequence[Example]) -> int:
    return len({prompt_key(example.prompt) for example in examples})


def _without(examples: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    taken = {prompt_key(example.prompt) for example in others}
    return [example for example in examples if prompt_key(example.prompt) not in taken]
