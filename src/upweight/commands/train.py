"""`train`: check everything that can be checked, then hand the run to `fit`.

torch takes seconds to import, so it waits until the settings and the data have passed.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import yaml

from upweight.commands.episodes import for_episodes, with_tools
from upweight.commands.inputs import absolute_outputs, require_columns
from upweight.data.reading.dataset import read_dataset
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.evaluation.metrics import require_metrics
from upweight.methods.config import TrainConfig
from upweight.planning.auto import as_chosen, with_method, with_sound_settings
from upweight.planning.reward_logits import with_logits
from upweight.planning.splits import read_splits
from upweight.rewards.catalog import check_rewards
from upweight.run import Run
from upweight.runtime.processes import together
from upweight.runtime.progress import recorded_messages
from upweight.sampling.episodes.sessions import closing_environments
from upweight.settings import trl
from upweight.trainer_state import Callback
from upweight.training.run_folder import require_free
from upweight.training.selection import require_selectable

log = logging.getLogger(__name__)


def train(
    settings: TrainConfig,
    callbacks: Sequence[Callback] = (),
    shares_folder: bool = False,
    stand_in: str | None = None,
) -> Run:
    """With `shares_folder`, the caller has checked `out` and put files of its own there.

    A dry run estimates from the model `stand_in`, where its own does not exist yet.
    """
    with together(settings.device), closing_environments():
        return _train(settings, callbacks, shares_folder, stand_in)


def _train(
    settings: TrainConfig, callbacks: Sequence[Callback], shares_folder: bool, stand_in: str | None
) -> Run:
    settings = as_chosen(for_episodes(settings))
    if settings.max_staleness or settings.rewards_run_apart:  # A reward may run beside the updates.
        settings = settings.model_copy(update=absolute_outputs(settings))
    run = Run.at(settings.out)
    if not shares_folder:
        require_free(run, settings.resolved(), settings.resume, settings.method_defaults())
    with recorded_messages() as messages:
        settings, splits = checked(settings, stand_in)
    if settings.dry_run:
        from upweight.planning.estimate import describe_estimate
        from upweight.planning.micro_batch import with_micro_batch

        log.info("\n%s", yaml.safe_dump(settings.resolved(), sort_keys=False).rstrip())
        log.info("\n%s", describe_estimate(with_micro_batch(settings, splits), splits, stand_in))
        return run
    from upweight.commands.fit import fit

    fit(run, settings, splits, messages, callbacks)
    return run


def checked(settings: TrainConfig, stand_in: str | None = None) -> tuple[TrainConfig, Splits]:
    """Read the data and settle auto, refusing all that can be refused without loading a model."""
    settings = for_episodes(settings)
    check_rewards(settings.reward)
    require_metrics(settings.metrics)
    goes_by_scores = settings.method == "auto" and not settings.reward
    dataset, choice = read_dataset(settings.data, settings, asks=goes_by_scores), None
    if settings.method == "auto":
        settings, choice = with_method(settings, dataset)
        settings = for_episodes(settings)
    _warn_of_ignored_beta(settings)
    source = settings.definition.source
    splits = read_splits(settings, source.compares_answers, dataset=dataset)
    listed: dict[str, Any] = {k: with_tools(part, settings) for k, part in splits.by_name.items()}
    splits = replace(splits, **listed)
    for examples in splits.by_name.values():
        require_columns(examples, settings.prompt_template)
    require_columns(splits.test or splits.val, None, settings.knowledge_column, settings.breakdown)
    require_selectable(settings, splits, source.val_metrics(settings))
    source.check(settings, splits)
    from upweight.commands.fit import check_runnable

    check_runnable(settings)
    if settings.dry_run or not stand_in:  # An earlier stage's model will bring its own.
        settings = _with_prompt_defaults(settings, splits, stand_in, is_auto=bool(choice))
    settings = with_sound_settings(settings, splits, choice, stand_in) if choice else settings
    return with_logits(settings, splits), splits


def _warn_of_ignored_beta(settings: TrainConfig) -> None:
    """Any other value is refused, but every method has always accepted a setting's default."""
    takes = settings.definition.takes()
    if "beta" in settings.model_fields_set - takes and (hint := trl.beta_hint(takes)):
        log.warning("%s ignores --beta.%s", settings.definition.name, hint)


def _with_prompt_defaults(
    settings: TrainConfig, splits: Splits, stand_in: str | None, is_auto: bool
) -> TrainConfig:
    from upweight.models.storage.source import ModelSource
    from upweight.planning.prompts import (
        are_chats,
        as_trained,
        with_prompt_defaults,
        with_scorer_limits,
    )

    try:
        source = ModelSource.find(settings.with_model(stand_in) if stand_in else settings)
    except UserError:  # A dry run goes on without the model, and a real one says why it cannot.
        return settings
    examples = [*splits.train, *splits.val, *splits.test]
    if settings.definition.source.trains_scorer:
        return with_scorer_limits(settings, source, examples)
    if settings.chat is None and not are_chats(examples):  # Held-out prompts may be plain text.
        settings = as_trained(settings, splits.train)
    samples = bool(settings.samples)
    return with_prompt_defaults(settings, source, examples, samples=samples, chooses_chat=is_auto)
