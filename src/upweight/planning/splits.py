"""Dividing a run's data into training, validation and test prompts."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import xxhash

from upweight.data.reading.dataset import Dataset, read_dataset
from upweight.data.reading.episodes import bare_task
from upweight.data.reading.locations import has_split
from upweight.data.records import Example
from upweight.data.splits import Splits, hold_out
from upweight.errors import UserError
from upweight.settings.base import Data
from upweight.settings.train import TrainSettings

_HELD_SHARE = 0.1
_NO_ANSWER_COLUMNS = dict.fromkeys(
    ("completion_column", "reward_column", "chosen_column", "rejected_column")
)

log = logging.getLogger(__name__)


def read_splits(
    settings: TrainSettings,
    always_test: bool,
    tell: Callable[..., None] = log.info,
    dataset: Dataset | None = None,
) -> Splits:
    """No test prompt is a validation prompt. `dataset` is --data, if it has been read.

    Without `always_test`, test prompts are held out only if answers to them can be scored.
    """
    dataset = dataset or read_dataset(settings.data, settings)
    tell("Read %s.", dataset.describe())
    train, seed, limit = dataset.examples, settings.seed, settings.eval_prompts
    prompts = left = _count(train)

    def held(split: str, source: Data | None, fewest: int) -> list[Example]:
        nonlocal train, left
        if source == "none":
            return []
        if source or has_split(settings.data, split):
            return _read_held_out(source or settings.data, settings, split)
        count = min(max(fewest, int(_HELD_SHARE * prompts)), limit, left - 1)
        train, examples = hold_out(train, count, seed)
        left -= count
        return examples

    val = held("val", settings.val, fewest=1)
    has_verdict = settings.test or settings.scores_answers or settings.teacher or always_test
    # An interval needs two prompts, which all but the very smallest data can spare.
    test = held("test", settings.test, fewest=2 if prompts >= 5 else 1) if has_verdict else []
    test = hold_out(test, limit, seed)[1]
    if apart := _without(val, test):
        val = apart
    elif val:  # The same prompts were given for both.
        test, val = hold_out(test, _count(test) // 2, seed)
    val = hold_out(val, limit, seed + 1)[1]
    if settings.train_prompts:
        train = hold_out(train, settings.train_prompts, seed)[1]
    tell(f"Prompts: {len(train):,} to train on, {len(val):,} to validate, {len(test):,} to test.")
    return Splits(train, val, test, reward_kind=dataset.reward_kind)


def overlap_warnings(splits: Splits) -> list[str]:
    judged, train = splits.test or splits.val, splits.train
    if any(one.episode for example in train for one in example.completions):
        judged, train = list(map(bare_task, judged)), list(map(bare_task, train))
    if seen := len(judged) - len(_without(judged, train)):
        return [
            f"{seen} of the {len(judged)} held-out prompts also helped to make the model, "
            "so the result may overstate how the model does on new prompts."
        ]
    return []


def splits_digest(splits: Splits) -> str:
    contents = xxhash.xxh3_128()
    for examples in (splits.train, splits.val, splits.test):
        contents.update(b"\0")
        for example in examples:
            turns = "".join(ascii(one.turns) for one in example.completions if one.turns)
            contents.update((ascii(example) + turns).encode())
    return contents.hexdigest()


def _read_held_out(source: Data, settings: TrainSettings, split: str) -> list[Example]:
    """A file of prompts alone need not have the columns named for answers and scores."""
    try:
        return read_dataset(source, settings, split).examples
    except UserError:
        with suppress(UserError):
            bare = read_dataset(source, settings.model_copy(update=_NO_ANSWER_COLUMNS), split)
            flagged = {getattr(settings, key) for key in _NO_ANSWER_COLUMNS}
            if bare.layout == "prompts" and not flagged & bare.examples[0].columns.keys():
                return bare.examples
        raise


def _count(examples: Sequence[Example]) -> int:
    return len({xxhash.xxh3_128_digest(example.key.encode()) for example in examples})


def _without(examples: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    """`others` may be a million, so their keys are not kept."""
    taken = {example.key for example in examples}.intersection(other.key for other in others)
    return [example for example in examples if example.key not in taken]
