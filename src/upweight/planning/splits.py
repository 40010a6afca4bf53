"""Dividing a run's data into training, validation and test prompts."""

import logging
from collections.abc import Sequence, Set
from contextlib import suppress
from typing import NamedTuple

import xxhash

from upweight.data.reading.dataset import Dataset, read_dataset
from upweight.data.reading.episodes import task_of
from upweight.data.reading.locations import has_split
from upweight.data.records import Example
from upweight.data.splits import Splits, has_ratings, hold_out, prompt_id
from upweight.errors import UserError
from upweight.evaluation.agreement import AGREEMENT, can_show_agreement
from upweight.evaluation.trained_prompts import ids_of, is_among
from upweight.methods.config import TrainConfig
from upweight.runtime.terminal import counted, inflected
from upweight.settings.base import Data
from upweight.settings.data import ReadSettings
from upweight.settings.rewards import NEEDS_GOLD
from upweight.settings.train import TrainSettings
from upweight.sources.online.source import Rollouts

_HELD_SHARE = 0.1
_RATED_SHARE, _RATED_PROMPTS = 0.2, 50
"""Where held-out ratings are all the evidence, a tenth of a small file is too few."""
_ENOUGH_PROMPTS = 10
"""With this many, episodes are split by prompt alone, since a column may never reach them."""
_NO_ANSWER_COLUMNS = dict.fromkeys(
    ("completion_column", "reward_column", "chosen_column", "rejected_column", "corrected_column")
)

log = logging.getLogger(__name__)


class Sources(NamedTuple):
    """The data that a run's splits are drawn from."""

    data: Dataset
    held_out: dict[str, list[Example]]
    """The val and test prompts, where they were given apart, and those to --keep."""
    has_test: bool

    @property
    def by_key(self) -> dict[str, list[Example]]:
        return {"data": self.data.examples, **self.held_out}


def needs_test(settings: TrainConfig, dataset: Dataset) -> bool:
    """Whether there can be a verdict, for which test prompts are then held out."""
    has_verdict = bool(settings.test or settings.scores_answers or settings.teacher)
    source = settings.definition.source
    if settings.val == "none" and source.follows_ratings():  # Or no new prompt would be answered.
        has_verdict = has_verdict or has_ratings(dataset.examples)
    is_judged = source.compares_answers or _is_judged_by_ratings(settings, dataset.examples)
    return has_verdict or is_judged


def read_sources(settings: TrainSettings, has_test: bool, data: Dataset | None = None) -> Sources:
    """`data` is --data, if it has been read."""
    data, held_out = data or read_dataset(settings.data, settings), {}
    named = {"val": settings.val, "test": settings.test if has_test else "none"}
    for split, source in named.items():
        if source != "none" and (source or has_split(settings.data, split)):
            held_out[split] = _read_held_out(source or settings.data, settings, split)
    if settings.keep:
        held_out["keep"] = _read_kept(settings.keep, settings)
    return Sources(data, held_out, named["test"] != "none")


def divide(sources: Sources, settings: TrainConfig, earlier: Set[bytes] = frozenset()) -> Splits:
    """No test prompt is a validation prompt.

    The starting model's own training prompts, whose ids are `earlier`, are held out last.
    """
    train, seed, limit = sources.data.examples, settings.seed, settings.eval_prompts
    if _needs_right_answers(settings):
        train = _with_right_answers(train)
    by_prompt_alone = settings.has_episodes and len(set(map(_asked_id, train))) >= _ENOUGH_PROMPTS
    identify = _asked_id if by_prompt_alone else prompt_id
    prompts = left = len(set(map(identify, train)))
    used = {identify(one) for one in train if is_among(one, earlier)} if earlier else set()
    share = int(_HELD_SHARE * prompts)
    # Below these sizes even a fifth shows nothing. A pair is one comparison, and scores give more.
    fewest = 50 if sources.data.reward_kind == "implied" else 30
    if prompts >= fewest and _is_judged_by_ratings(settings, train):
        share = max(share, min(int(_RATED_SHARE * prompts), _RATED_PROMPTS))

    def held(split: str, count: int) -> list[Example]:
        nonlocal train, left
        is_wanted = sources.has_test if split == "test" else settings.val != "none"
        if split in sources.held_out or not is_wanted:
            return sources.held_out.get(split, [])
        count = min(count, limit, left - 1)
        train, examples = hold_out(train, count, seed, True, used, identify)
        left -= count
        return examples

    # An interval needs two prompts, which all but the very smallest data can spare.
    val_count, test_count = max(share, 1), max(share, 2 if prompts >= 5 else 1)
    if used and (new := prompts - len(used)) < min(val_count, limit) + min(test_count, limit):
        # The prompts that are new to the starting model are too few for both.
        test = held("test", min(test_count, new) if new > 1 else test_count)
        val = held("val", val_count)
    else:
        val, test = held("val", val_count), held("test", test_count)
    test = hold_out(test, limit, seed, by_id=True)[1]
    tested = set(map(prompt_id, test))
    if apart := [one for one in val if prompt_id(one) not in tested]:
        val = apart
    elif val:  # The same prompts were given for both.
        test, val = hold_out(test, len(tested) // 2, seed, by_id=True)
    val = hold_out(val, limit, seed + 1, by_id=True)[1]
    if settings.environment:  # A task may have many copies.
        val, test = (hold_out(part, limit, seed)[1] for part in (val, test))
    if settings.train_prompts:
        train = hold_out(train, settings.train_prompts, seed)[1]
    return Splits(train, val, test, reward_kind=sources.data.reward_kind)


def overlap_warnings(splits: Splits, earlier: Set[bytes] = frozenset()) -> list[str]:
    """`earlier` are the ids of the prompts that the starting model was trained on."""
    judged, ids = splits.test or splits.val, ids_of(splits.train) | earlier
    if seen := sum(is_among(example, ids) for example in judged):
        return [
            f"{seen:,} of the {counted(len(judged), 'held-out prompt')} "
            f"{inflected(seen, 'was', 'were')} in the training or validation "
            "data, so the result may overstate how the model does on new prompts."
        ]
    trained = {_row_id(example) for example in splits.train if example.context}
    if copies := sum(_row_id(example) in trained for example in judged if example.context):
        return [
            f"{copies:,} of the {counted(len(judged), 'held-out row')} "
            f"{inflected(copies, 'equals a training row', 'equal training rows')}. The task of "
            "such a row is new only if the environment draws it at random."
        ]
    return []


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


def _read_kept(source: Data, settings: TrainSettings) -> list[Example]:
    """Its columns need not be those of the data, nor fill a --prompt-template."""
    plain = ReadSettings(encoding=settings.encoding, reward_column="none", corrected_column="none")
    if column := settings.prompt_column:
        with suppress(UserError):
            return read_dataset(source, plain.model_copy(update={"prompt_column": column})).examples
    return read_dataset(source, plain).examples


def _is_judged_by_ratings(settings: TrainConfig, train: Sequence[Example]) -> bool:
    follows_ratings = settings.definition.source.follows_ratings()
    if not follows_ratings or settings.trains_on_reward:
        return False
    is_asked = settings.select == AGREEMENT and has_ratings(train)
    return is_asked or can_show_agreement(train, _HELD_SHARE)


def _needs_right_answers(settings: TrainConfig) -> bool:
    """Whether a prompt is of no use without one: the method samples, and only checkers score."""
    trained = [spec for spec in settings.reward if spec.train]
    are_checkers = bool(trained) and all(s.kind in NEEDS_GOLD and not s.column for s in trained)
    return are_checkers and isinstance(settings.definition.source, Rollouts)


def _with_right_answers(examples: list[Example]) -> list[Example]:
    kept = [example for example in examples if example.gold or not example.completions]
    if not kept:
        raise UserError(
            "The reward compares with right answers, but no answer in the data is rated as good. "
            "Name their column, as in exact_match,column=NAME, or give --reward-column none."
        )
    if left_out := len(examples) - len(kept):
        log.warning("Left out %s with no good answer to compare with.", counted(left_out, "prompt"))
    return kept


def _asked_id(example: Example) -> bytes:
    return prompt_id(Example(task_of(example).prompt, images=example.images))


def _row_id(example: Example) -> bytes:
    row = example.prompt, example.images, sorted(example.columns.items())
    return xxhash.xxh3_128_digest(ascii(row).encode())
