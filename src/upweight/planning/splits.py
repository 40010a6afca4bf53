"""Dividing a run's data into training, validation and test prompts."""

import logging
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from upweight.data.reading.dataset import Dataset, read_dataset
from upweight.data.reading.episodes import task_of
from upweight.data.reading.locations import has_split, is_local
from upweight.data.records import Example
from upweight.data.splits import Splits, has_ratings, hold_out, prompt_id
from upweight.errors import UserError
from upweight.evaluation.trained_prompts import ids_of, is_among, stored_ids
from upweight.methods.registry import refused_keys, registered
from upweight.planning.merging import run_settings
from upweight.planning.run_identity import held_test_prompts, stored_splits
from upweight.run import Run
from upweight.runtime.terminal import counted
from upweight.sampling.episodes.toolset import Toolset
from upweight.settings.base import Data, as_list
from upweight.settings.rewards import NEEDS_GOLD
from upweight.settings.stored import has_stored_settings, model_folder
from upweight.settings.train import TrainSettings
from upweight.sources.online.source import Rollouts

_HELD_SHARE = 0.1
_RATED_SHARE, _RATED_PROMPTS = 0.2, 50
"""Where held-out ratings are all the evidence, a tenth of a small file is too few."""
_MANY_ANSWERS = 32
_ENOUGH_PROMPTS = 10
"""With this many, episodes are split by prompt alone, since a column may never reach them."""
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

    Without `always_test`, test prompts are held out only if answers can be scored or are rated.
    """
    dataset = dataset or read_dataset(settings.data, settings)
    tell("Read %s.", dataset.describe())
    splits = _divided(dataset, settings, always_test, verbatim=False)
    if (run := Run.at(settings.out)).begun and not _began_with(run, splits, settings):
        # The run may be from before texts were cut, tasks joined or prompts left out.
        whole = read_dataset(settings.data, settings, verbatim=True)
        earlier = _divided(whole, settings, always_test, verbatim=True)
        splits = earlier if _began_with(run, earlier, settings) else splits
    train, val, test = map(len, splits.by_name.values())
    tell(f"Prompts: {train:,} to train on, {val:,} to validate, {test:,} to test.")
    return splits


def _divided(
    dataset: Dataset, settings: TrainSettings, always_test: bool, verbatim: bool
) -> Splits:
    train, seed, limit = dataset.examples, settings.seed, settings.eval_prompts
    if not verbatim and _needs_right_answers(settings):
        train = _with_right_answers(train)
    by_id = settings.data_version > 1
    identify = spelling = prompt_id if by_id else _exact_id
    if (
        settings.has_episodes
        and not verbatim
        and len(set(map(_asked_id, train))) >= _ENOUGH_PROMPTS
    ):
        identify = _asked_id
    prompts = left = len(set(map(identify, train)))
    earlier = trained_before(settings.model) if by_id else set()
    used = {identify(one) for one in train if is_among(one, earlier)} if earlier else set()
    by_ratings = by_id and _is_judged_by_ratings(settings) and has_ratings(train)
    share = int(_HELD_SHARE * prompts)
    # Below these sizes even a fifth shows nothing. A pair is one comparison, and scores give more.
    if by_ratings and prompts >= (50 if dataset.reward_kind == "implied" else 30):
        share = max(share, min(int(_RATED_SHARE * prompts), _RATED_PROMPTS))

    def held(split: str, source: Data | None, count: int) -> list[Example]:
        nonlocal train, left
        if source == "none":
            return []
        if source or has_split(settings.data, split):
            return _read_held_out(source or settings.data, settings, split, verbatim)
        count = min(count, limit, left - 1)
        train, examples = hold_out(train, count, seed, by_id, used, identify)
        left -= count
        return examples

    has_verdict = settings.test or settings.scores_answers or settings.teacher or always_test
    test_source = settings.test if has_verdict or by_ratings else "none"
    # An interval needs two prompts, which all but the very smallest data can spare.
    val_count, test_count = max(share, 1), max(share, 2 if prompts >= 5 else 1)
    if used and (new := prompts - len(used)) < min(val_count, limit) + min(test_count, limit):
        # The prompts that are new to the starting model are too few for both.
        test = held("test", test_source, min(test_count, new) if new > 1 else test_count)
        val = held("val", settings.val, val_count)
    else:
        val = held("val", settings.val, val_count)
        test = held("test", test_source, test_count)
    test = hold_out(test, limit, seed, by_id)[1]
    tested = set(map(spelling, test))
    if apart := [one for one in val if spelling(one) not in tested]:
        val = apart
    elif val:  # The same prompts were given for both.
        test, val = hold_out(test, len(tested) // 2, seed, by_id)
    val = hold_out(val, limit, seed + 1, by_id)[1]
    if settings.environment and not verbatim:  # A task may have many copies.
        val, test = (hold_out(part, limit, seed)[1] for part in (val, test))
    if settings.train_prompts:
        train = hold_out(train, settings.train_prompts, seed)[1]
    return Splits(train, val, test, reward_kind=dataset.reward_kind)


def overlap_warnings(splits: Splits, earlier: Set[bytes] = frozenset()) -> list[str]:
    """`earlier` are the ids of the prompts that made the starting model."""
    judged, ids = splits.test or splits.val, ids_of(splits.train) | earlier
    if seen := sum(is_among(example, ids) for example in judged):
        return [
            f"{seen} of the {len(judged)} held-out prompts also helped to make the model, "
            "so the result may overstate how the model does on new prompts."
        ]
    trained = {_row_id(example) for example in splits.train if example.context}
    if copies := sum(_row_id(example) in trained for example in judged if example.context):
        return [
            f"{copies} of the {len(judged)} held-out rows equal training rows, so their tasks are "
            "new only if the environment draws them at random."
        ]
    return []


def trained_before(model: str) -> set[bytes]:
    """The ids of the prompts that a model was trained on, in its run and in those before it."""
    folder = Path(model_folder(model))
    if (stored := stored_ids(folder)) is not None:
        return stored
    # upweight 0.1.0 stored none, so the run's data is read again.
    run = Run(folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent)
    began = run_settings(run.path) if has_stored_settings(folder) else None
    if not began:
        return set()
    splits = run_splits(run)
    return ids_of(splits.train if splits else ()) | trained_before(began["model"])


def run_splits(run: Run) -> Splits | None:
    """The data of a finished run, if its files are still there."""
    began = run_settings(run.path)
    given = (as_list(began.get(key) or []) for key in ("data", "val", "test")) if began else ()
    # The run may have been downloaded, so nothing that it names is fetched.
    if not began or not all(name == "none" or is_local(name) for some in given for name in some):
        return None
    try:
        # Without the method, which may be a user's own code.
        keys = TrainSettings.model_fields.keys() - refused_keys(None) - {"rounds"}
        common = {key: value for key, value in began.items() if key in keys}
        common |= {"out": str(run.path), "resume": False}
        return read_splits(TrainSettings.parse(common), held_test_prompts(run), log.debug)
    except UserError as error:
        log.info("The data of %s is not compared with this: %s", run, error)
        return None


def splits_digest(splits: Splits) -> str:
    contents = xxhash.xxh3_128()
    for examples in (splits.train, splits.val, splits.test):
        contents.update(b"\0")
        for example in examples:
            turns = "".join(ascii(one.turns) for one in example.completions if one.turns)
            for piece in (*_repr_in_pieces(example), turns.encode()):
                contents.update(piece)
    return contents.hexdigest()


def _repr_in_pieces(example: Example) -> Iterator[bytes]:
    """Each answer repeats its row's columns, which may list all answers. They are spelt once."""
    if not (example.completions[_MANY_ANSWERS:] and example.columns):
        yield ascii(example).encode()
        return
    stand_in = {"upweight's columns": None}
    answers = [
        replace(one, columns=stand_in) if one.columns is example.columns else one
        for one in example.completions
    ]
    first, *rest = ascii(replace(example, completions=answers)).split(ascii(stand_in))
    columns = ascii(example.columns).encode()
    yield first.encode()
    for piece in rest:
        yield from (columns, piece.encode())


def _read_held_out(
    source: Data, settings: TrainSettings, split: str, verbatim: bool
) -> list[Example]:
    """A file of prompts alone need not have the columns named for answers and scores."""
    try:
        return read_dataset(source, settings, split, verbatim=verbatim).examples
    except UserError:
        with suppress(UserError):
            bare = read_dataset(source, settings.model_copy(update=_NO_ANSWER_COLUMNS), split)
            flagged = {getattr(settings, key) for key in _NO_ANSWER_COLUMNS}
            if bare.layout == "prompts" and not flagged & bare.examples[0].columns.keys():
                return bare.examples
        raise


def _is_judged_by_ratings(settings: TrainSettings) -> bool:
    """A user's own method is taken to learn from ratings, since its code may be gone."""
    method = registered().get(settings.method)
    return not settings.trains_on_reward and (not method or method.source.follows_ratings())


def _needs_right_answers(settings: TrainSettings) -> bool:
    """Whether a prompt is of no use without one: the method samples, and only checkers score."""
    method, trained = registered().get(settings.method), [s for s in settings.reward if s.train]
    are_checkers = bool(trained) and all(s.kind in NEEDS_GOLD and not s.column for s in trained)
    return are_checkers and bool(method and isinstance(method.source, Rollouts))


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


def _began_with(run: Run, splits: Splits, settings: TrainSettings) -> bool:
    """The stored digests include the list of tools, whose code only resuming may run."""
    tools = Toolset.load(settings) if settings.resume and settings.has_episodes else None
    for name, stored in stored_splits(run).items():
        part = splits.by_name[name]
        if settings.has_episodes and not tools:
            is_same = stored["prompts"] == len(part)
        else:
            listed = list(map(tools.listed_in, part)) if tools else part
            is_same = stored["digest"] == splits_digest(Splits(listed))
        if not is_same:
            return False
    return True


def _row_id(example: Example) -> bytes:
    row = example.prompt, example.images, sorted(example.columns.items())
    return xxhash.xxh3_128_digest(ascii(row).encode())


def _exact_id(example: Example) -> bytes:
    return xxhash.xxh3_128_digest(example.key.encode())
