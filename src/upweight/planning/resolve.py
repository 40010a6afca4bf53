"""From a request to its plan: decided once for a new run, and loaded for one that has begun.

torch takes seconds to import, so it waits until the settings and the data have passed.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from upweight.data.columns import plain
from upweight.data.dates import find_date_column
from upweight.data.outdated import without_outdated
from upweight.data.prompt_templates import require_columns
from upweight.data.reading.dataset import Dataset, read_dataset
from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.evaluation.measures import require_metrics
from upweight.methods.config import TrainConfig
from upweight.planning import migration
from upweight.planning.auto import with_method
from upweight.planning.changes import require_same_data
from upweight.planning.episodes import with_tools
from upweight.planning.plan import Plan, contents_of, load_plan
from upweight.planning.request import Request, asked_keys
from upweight.planning.selection import choose_select, require_selectable, without_ratings
from upweight.planning.splits import Sources, divide, needs_test, read_sources
from upweight.planning.stored_runs import planned_splits, trained_before
from upweight.rewards.catalog import check_rewards

_DRAWN_AGAIN = (
    "The record of this run's splits was lost, so they were drawn again. "
    "If the data had changed, a test prompt may have been trained on."
)

log = logging.getLogger(__name__)


def resolve(request: Request, stand_in: str | None = None) -> Plan:
    """Refuses all that can be refused without loading a model.

    Where an earlier stage has yet to make the model, `stand_in` is looked at in its place.
    """
    check_rewards(request.settings.reward)
    require_metrics(request.settings.metrics)
    return _stored(request) if request.stored else _decided(request, stand_in)


def _decided(request: Request, stand_in: str | None) -> Plan:
    given = request.settings
    dataset = read_dataset(given.data, given, asks=given.method == "auto" and not given.reward)
    if _is_plain_text(given, dataset):
        request = Request.of({**request.values, "text_column": dataset.columns["prompt"]})
        dataset = read_dataset(given.data, request.settings)
    log.info("Read %s.", dataset.describe())
    settings, choice = with_method(request, dataset)
    sources = read_sources(settings, needs_test(settings, dataset), dataset)
    earlier = trained_before(settings.model)
    splits = divide(sources, settings, earlier)
    settings = _with_date_column(settings, [*splits.train, *splits.val])
    listed = _checked(settings, splits)
    from upweight.planning.sizing import with_sizes  # imports torch

    settings = with_sizes(settings, listed, choice, stand_in)
    select = choose_select(settings, listed, earlier)
    return Plan(settings, listed, select, sources.by_key, asked_keys(request.values), drawn=splits)


def _is_plain_text(settings: TrainConfig, dataset: Dataset) -> bool:
    """A lone `text` column holds prompts if there is a reward for their answers."""
    imitates = settings.method in ("auto", "nll", "sft") and not settings.reward
    is_text = dataset.layout == "prompts" and plain(dataset.columns.get("prompt", "")) == "text"
    return imitates and is_text and not (settings.prompt_column or settings.has_episodes)


def _stored(request: Request) -> Plan:
    settings, run = request.settings, request.run
    dataset = read_dataset(settings.data, settings)
    log.info("Read %s.", dataset.describe())
    if stored := load_plan(run):
        sources = read_sources(settings, "test" in stored.sources, dataset)
        now = {key: contents_of(examples) for key, examples in sources.by_key.items()}
        require_same_data(run.path, stored.sources, now)
        splits, select = planned_splits(stored, sources), stored.select
        asked, warnings = stored.asked, stored.warnings
    else:
        sources, splits, warnings = _recovered(request, dataset)
        select, asked = migration.select_of(run, settings, without_ratings(settings)), []
    is_finished = run.finished and not request.goes_further
    listed = _checked(settings, splits)
    return Plan(
        settings, listed, select, sources.by_key, asked, warnings, True, is_finished, splits
    )


def _recovered(request: Request, dataset: Dataset) -> tuple[Sources, Splits, list[str]]:
    """For a run without a plan. Also returns a warning, if these may not be the splits it had."""
    settings, run = request.settings, request.run
    earlier = trained_before(settings.model)
    if not (sizes := migration.split_sizes(run)):
        sources = read_sources(settings, needs_test(settings, dataset), dataset)
        return sources, divide(sources, settings, earlier), [_DRAWN_AGAIN]
    sources = read_sources(settings, bool(sizes["test"]), dataset)
    likely = migration.likely_splits(run, sources, settings, earlier)
    for splits in likely:
        if migration.began_with(run, _with_tools(splits, settings)):
            return sources, splits, []
    log.warning(migration.READ_DIFFERENTLY)
    return sources, likely[0], [migration.READ_DIFFERENTLY]


def _checked(settings: TrainConfig, splits: Splits) -> Splits:
    """The splits as the model will see them, with any tools listed."""
    train, val, test = map(len, splits.by_name.values())
    log.info(f"Prompts: {train:,} to train on, {val:,} to validate, {test:,} to test.")
    source = settings.definition.source
    splits = _with_tools(source.cleaned(_up_to_date(splits, settings)), settings)
    for examples in splits.by_name.values():
        require_columns(examples, settings.prompt_template)
    require_columns(splits.test or splits.val, None, settings.knowledge_column, settings.breakdown)
    require_selectable(settings, splits, source.val_metrics(settings))
    source.check(settings, splits)
    from upweight.engine.hardware import Hardware  # imports torch
    from upweight.training.optimizer import check_optimizer
    from upweight.training.trackers import check_trackers

    check_optimizer(settings, sharded=Hardware.choose(settings).sharded)
    check_trackers(settings.trackers, settings.keep_rollouts)
    return splits


def _with_date_column(settings: TrainConfig, logs: Sequence[Example]) -> TrainConfig:
    learns_from_logs = settings.rounds or not settings.samples
    column = find_date_column(logs if learns_from_logs else (), settings.date_column)
    return settings.model_copy(update={"date_column": column})


def _up_to_date(splits: Splits, settings: TrainConfig) -> Splits:
    """Test ratings have no say in what is trained on."""
    found = without_outdated([*splits.train, *splits.val], settings.date_column)
    return replace(splits, train=found[: len(splits.train)], val=found[len(splits.train) :])


def _with_tools(splits: Splits, settings: TrainConfig) -> Splits:
    train, val, test = (with_tools(part, settings) for part in splits.by_name.values())
    return replace(splits, train=train, val=val, test=test)
