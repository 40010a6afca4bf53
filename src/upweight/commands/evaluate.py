"""`evaluate`: measure a model, beside the one that it started from."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext

from upweight.commands.announce import announce, offer_comparison
from upweight.commands.inputs import rewards_for, splits_to_read, with_system_prompt
from upweight.data.dates import find_date_column
from upweight.data.outdated import without_outdated
from upweight.data.prompt_templates import require_columns
from upweight.data.rating_model import MOST_RATINGS
from upweight.data.reading.dataset import read_dataset
from upweight.data.reading.locations import has_split
from upweight.data.records import Example
from upweight.data.splits import Splits, hold_out
from upweight.evaluation.measures import Subject, measure, require_metrics
from upweight.evaluation.results import Results, conclude
from upweight.evaluation.trained_prompts import ids_of
from upweight.planning.episodes import for_episodes, with_tools
from upweight.planning.splits import overlap_warnings
from upweight.planning.stored_runs import run_splits, trained_before
from upweight.rewards.catalog import check_rewards
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.runtime.files import created, require_unused
from upweight.runtime.processes import first_only, on_first, together
from upweight.runtime.unfinished import unfinished_work
from upweight.sampling.episodes.sessions import closing_environments
from upweight.settings.commands import EvaluateSettings

log = logging.getLogger(__name__)


def evaluate(settings: EvaluateSettings) -> Run:
    settings = for_episodes(settings)
    run = Run.at(settings.out)
    with together(settings.device), closing_environments():
        require_unused(run.path)
        examples, logs = _examples(settings)
        with unfinished_work(run.path) as kept:
            _publish(run, _examine(settings, examples, logs, kept))
    return run


def _examples(settings: EvaluateSettings) -> tuple[Sequence[Example], list[Example]]:
    """The examples to evaluate on, and all that were read."""
    check_rewards(settings.reward)
    require_metrics(settings.metrics)
    read: list[Example] = []
    for split in splits_to_read(settings.data, settings.split):
        dataset = read_dataset(settings.data, settings, split)
        log.info("Read %s.", dataset.describe())
        read += dataset.examples
    examples = read = list(with_system_prompt(read, settings))
    if settings.eval_prompts:
        examples = hold_out(examples, settings.eval_prompts, settings.seed)[1]
    require_columns(
        examples, settings.prompt_template, settings.knowledge_column, settings.breakdown
    )
    return with_tools(examples, settings), read


@first_only
def _publish(run: Run, results: Results) -> None:
    with created(run.path) as folder:
        results.save(folder)
    announce(results)
    log.info("Report: %s", run.report)
    offer_comparison(run, results)


def _examine(
    settings: EvaluateSettings, examples: Sequence[Example], logs: list[Example], kept: Cache
) -> Results:
    # These import torch, which is slow, so the data is checked first.
    from upweight.models.build import build_auxiliary, build_policy
    from upweight.models.storage.source import ModelSource
    from upweight.planning.lengths import warn_of_cut_prompts
    from upweight.planning.prompts import with_prompt_defaults
    from upweight.planning.starting_models import require_same_start, starting_settings
    from upweight.sampling.answers import sampling_params
    from upweight.sampling.endpoint import endpoint_answers
    from upweight.sampling.episodes.runner import EpisodeRunner
    from upweight.sampling.generator import LocalGenerator
    from upweight.training.evaluator import Evaluator, reward_facts
    from upweight.training.generators import folder_beside, open_generator

    # The cache remembers scores, or an unchanged answer's could move by rounding between batches.
    source, cache = ModelSource.find(settings), Cache(settings.cache_dir, remembers=True)
    rewards = rewards_for(settings, _training_examples(settings, logs), cache, settings.device)
    rated = () if rewards.trained else _rated(logs, settings.date_column)
    settings = with_prompt_defaults(settings, source, examples, samples=True)
    policy = build_policy(source, settings, settings, cache=cache)
    warn_of_cut_prompts(policy.codec, examples)
    before = None
    if settings.reference != "none" and not settings.reference_model:
        given = settings.reference
        before = settings.with_model(given) if given else starting_settings(settings)
    reference = build_auxiliary(policy, before) if before else None
    if before and not settings.reference:
        require_same_start(settings.model, before)
    params = sampling_params(policy, settings, settings.sampling_temperature, settings.samples)
    episodes = EpisodeRunner.of(settings, policy.codec)
    seen = _seen_in_training(settings.model)
    answers = cache if cache.keeps else kept
    evaluator = Evaluator(settings, params, rewards, answers, episodes, seen, kept)
    use_reference = (lambda: nullcontext(reference)) if reference else None
    folder, notes, earlier = folder_beside(settings.out), [], []
    if name := settings.reference_model:
        notes.append(f"Before is {name} at {settings.reference}.")
        texts = on_first(lambda: endpoint_answers(settings, policy.codec, examples, params, kept))
        earlier = evaluator.drafts_of(examples, texts)
    with closing(open_generator(policy, settings, folder)) as generator:
        later = evaluator.drafts(generator, examples, use_reference)
    if before and reference:
        notes.append(f"Before is {before.model}.")
        is_local = not settings.generator or ModelSource.find(before).base != source.base
        if is_local and settings.generator:
            notes.append("It has another base model than the server, so it was sampled locally.")
        generator = (
            LocalGenerator(reference) if is_local else open_generator(reference, settings, folder)
        )
        with closing(generator):
            earlier = evaluator.drafts(generator, examples)
    return conclude(
        **evaluator.compared(earlier, later, examples),
        logs=rated,
        measured_before=measure(Subject((), reference, examples), settings.metrics),
        measured_after=measure(Subject((), policy, examples), settings.metrics),
        model=settings.model,
        notes=notes,
        warnings=overlap_warnings(Splits([], test=examples), seen),
        **reward_facts(rewards),
    )


def _rated(logs: Sequence[Example], date_column: str | None) -> Sequence[Example]:
    """Of dated logs, only as many as a rating model reads, since comparing them is slow."""
    if (column := find_date_column(logs, date_column)) in (None, "none"):
        return logs
    return without_outdated(hold_out(logs, MOST_RATINGS, seed=0)[1], column)


def _training_examples(settings: EvaluateSettings, evaluated: list[Example]) -> Iterator[Example]:
    """What tfidf is fitted on: as in the run, if the model is one. Read only when asked for."""
    if splits := run_splits(Run.at(settings.model)):
        yield from splits.train
    elif has_split(settings.data, "train"):
        yield from read_dataset(settings.data, settings).examples
    else:
        yield from evaluated


def _seen_in_training(model: str) -> set[bytes]:
    """A run's validation prompts count too, since they chose its model."""
    splits = run_splits(Run.at(model))
    return trained_before(model) | ids_of(splits.val if splits else ())
