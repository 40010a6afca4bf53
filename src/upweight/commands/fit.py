"""From checked settings and data to a finished run folder."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from upweight.commands.announce import announce, offer_comparison
from upweight.commands.inputs import rewards_for
from upweight.commands.starting_models import as_begun, signatures
from upweight.data.records import Example
from upweight.data.splits import HeldOut, Splits, has_ratings
from upweight.engine.hardware import Hardware
from upweight.evaluation.intervals import Interval, change_interval, paired_changes
from upweight.evaluation.results import Results, conclude
from upweight.evaluation.trained_prompts import ids_of, store_ids
from upweight.methods.config import TrainConfig
from upweight.models.reference import Reference
from upweight.models.storage.model_card import update_model_card, write_model_card
from upweight.models.storage.signature import signature
from upweight.models.storage.source import ModelSource
from upweight.planning.lengths import cut_answer_warnings
from upweight.planning.micro_batch import with_micro_batch
from upweight.planning.prompts import as_trained, usual_system_prompt
from upweight.planning.run_identity import (
    SplitIdentity,
    note_edited_code,
    require_same_models,
    warn_of_later_edits,
)
from upweight.planning.splits import overlap_warnings, splits_digest, trained_before
from upweight.planning.workload import trains_on_logs
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.runtime.files import atomic
from upweight.runtime.processes import first_only, on_first
from upweight.runtime.shards import gathered
from upweight.sampling.answers import sampling_params
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.settings.optimizer import OptimizerSettings
from upweight.settings.stored import store_settings
from upweight.trainer_state import Callback, TrainerState
from upweight.training.agreement import RatedAnswers, rated_splits
from upweight.training.checkpoints import Checkpoints
from upweight.training.evaluator import Evaluator, EvaluatorSettings, reward_facts
from upweight.training.learner import PolicyLearner
from upweight.training.loader import HeldOutMetrics, Learner
from upweight.training.loop import Loop
from upweight.training.metrics_log import MetricsLog
from upweight.training.optimizer import check_optimizer
from upweight.training.run_folder import (
    claimed,
    is_extended,
    mark_finished,
    reopen,
    require_free,
    write_config,
)
from upweight.training.selection import AGREEMENT
from upweight.training.trackers import Trackers, check_trackers
from upweight.training.validation import Validator

_WORTH_COLLECTING = 10**7
"""Weights. With torch and transformers imported, a collection is slow."""

log = logging.getLogger(__name__)


def check_runnable(settings: TrainConfig) -> None:
    """The checks that need torch, but no model."""
    check_optimizer(settings, sharded=Hardware.choose(settings).sharded)
    check_trackers(settings.trackers, settings.keep_rollouts)


def fit(
    run: Run,
    settings: TrainConfig,
    splits: Splits,
    messages: Sequence[str],
    callbacks: Sequence[Callback],
) -> None:
    """`messages` were printed before the folder was this run's to write, and open its log."""
    begun = as_begun(settings, run)
    model = ModelSource.find(begun)
    for other in filter(None, (begun.reference, begun.local_teacher)):
        ModelSource.find(begun.with_model(other))  # A wrong name is refused before anything loads.
    identities = {name: _identity(examples) for name, examples in splits.by_name.items()}
    with claimed(run, identities), ExitStack() as opened:
        # Again, since another run may have begun here meanwhile.
        require_free(run, settings.resolved(), settings.resume, settings.method_defaults())
        if on_first(lambda: run.finished) and not is_extended(run, settings.resolved()):
            log.info("%s is already finished.", run.path)
            warn_of_later_edits(run, settings.resolved())
            return
        _open_log(run, messages)
        loop, validator, save_model = _build(run, begun, model, splits, callbacks)
        if isinstance(loop.loader.learner, PolicyLearner):
            opened.callback(loop.loader.learner.generator.close)
        opened.callback(loop.loader.close)
        require_same_models(run, signatures(begun))
        # Until the run has begun, its settings are free to change.
        loop.prepare(settings.resume and on_first(lambda: run.begun))
        edits = note_edited_code(run, settings.resolved(), loop.state.global_step)
        reopen(run)  # First, or a kill would leave a finished run that claims more steps.
        write_config(run, settings.resolved())
        method = settings.definition
        name = method.name + "".join(f" ({alias})" for alias in method.aliases)
        log.info(f"{name}: {loop.state.max_steps} updates, with batch size {settings.batch_size}.")
        validator.prepare()
        loop.run(settings.resolved())
        if 0 < (best := loop.state.best_step) < loop.state.global_step:
            log.info("Keeping the model of update %d, which did best in validation.", best)
        is_first_result = not on_first(lambda: run.has_results)
        if is_first_result:
            save_model(run.model)
        results = _final_results(begun, loop, validator, edits)
        if not is_first_result:  # Until now, the earlier model stayed beside its own verdict.
            loop.load_weights(loop.state.best_step)
            save_model(run.model)
        if validator.select == AGREEMENT and loop.state.best_step == 0:
            results.summary.notes.append(_keep_last(run, loop, save_model))
        _publish(run, settings, model.base, results)
    is_large = loop.loader.learner.model.num_parameters() > _WORTH_COLLECTING
    del loop, validator, save_model
    if is_large:
        gc.collect()  # Fused layers refer to themselves, and a later stage needs their memory.


def _identity(examples: Sequence[Example]) -> SplitIdentity:
    answers = sum(len(example.completions) for example in examples)
    return {"prompts": len(examples), "answers": answers, "digest": splits_digest(Splits(examples))}


@first_only
def _open_log(run: Run, messages: Sequence[str]) -> None:
    with (run.path / "train.log").open("a", encoding="utf-8") as file:
        file.writelines(messages)


def _build(
    run: Run,
    settings: TrainConfig,
    model: ModelSource,
    splits: Splits,
    callbacks: Sequence[Callback],
) -> tuple[Loop, Validator, Callable[[Path], None]]:
    """The last saves the model as it then is."""
    source, state = settings.definition.source, TrainerState()
    cache = Cache(settings.cache_dir or run.path / "cache")
    rewards = rewards_for(settings, splits.train, cache, settings.device, state)
    sized = with_micro_batch(settings, splits)
    if sized is not settings:
        log.info("Free memory allows --micro-batch-tokens %d.", sized.micro_batch_tokens)
    torch.manual_seed(settings.seed)
    loader, loss = source.open(sized, model, splits, rewards, cache), settings.loss_function()
    learner, evaluator = loader.learner, None
    weights = sum(parameter.numel() for parameter in learner.parameters().values())
    log.info(f"Training {weights:,} weights of {settings.model} on {learner.hardware}.")
    if settings.lora_dropout and source.has_ratios(settings):
        log.info("--lora-dropout is ignored: it would disturb %s's ratios.", settings.method)

    trained = trained_before(settings.model) | ids_of(splits.train)
    rated: dict[HeldOut, RatedAnswers] = {}
    if isinstance(learner, PolicyLearner):
        params = sampling_params(
            learner.policy, settings, settings.eval_temperature, settings.eval_samples
        )
        episodes = EpisodeRunner.of(settings, learner.policy.codec)
        part = settings.part(EvaluatorSettings)
        evaluator = Evaluator(part, params, rewards, cache, episodes, trained)
        if AGREEMENT in source.val_metrics(settings) and has_ratings(splits.train):
            start = Reference(learner.policy, Checkpoints.of_run(settings.out).weights)
            rated = rated_splits(splits, trained, learner.policy, start, cache)
    own = source.val_metrics(settings)[0]
    select = settings.select or ("reward" if rewards.trained else own)
    # --refresh-threshold is in the units of the loss.
    is_open = not (settings.select or rewards.trained) and settings.refresh_threshold is None
    by_agreement = is_open and source.follows_ratings() and settings.data_version > 1
    validator = Validator(
        loader,
        loss,
        splits,
        select,
        evaluator,
        own,
        not source.compares_answers,
        rated,
        by_agreement,
    )
    base = on_first(lambda: signature(model.base))
    save_model = partial(_save_model, learner, settings, splits.train, base, trained)

    def keep_model(step: int) -> None:
        save_model(run.path / "checkpoints" / f"model-{step}")

    loop = Loop(
        loader,
        loss,
        rewards,
        settings.model_copy(update={"lr": settings.peak_lr}).part(OptimizerSettings),
        state,
        Checkpoints.of_run(settings.out),
        MetricsLog(run.path, Trackers(run.path, settings.trackers, settings.keep_rollouts)),
        validate=validator.validate if splits.val else None,
        save_every=settings.save_every,
        after_save=keep_model if settings.keep_models else None,
        dropout=bool(settings.lora_dropout) and not source.has_ratios(settings),
        callbacks=callbacks,
    )
    return loop, validator, save_model


@first_only
def _publish(run: Run, settings: TrainConfig, base: str, results: Results) -> None:
    facts = {key: settings.resolved()[key] for key in ("method", "model", "data", "seed")}
    findings = _findings(results.summary.model_dump())
    if not update_model_card(
        run.model, _findings(run.summary) if run.has_results else [], findings
    ):
        write_model_card(run.model, base, facts, findings)
    results.save(run.path)
    mark_finished(run)
    announce(results)
    log.info("Model: %s\nReport: %s", run.model, run.report)
    offer_comparison(run, results)


def _findings(summary: Mapping[str, Any]) -> list[str]:
    warnings = (f"Warning: {warning}" for warning in summary["warnings"])
    return [summary["verdict"], *summary["notes"], *warnings]


def _save_model(
    learner: Learner,
    settings: TrainConfig,
    train: Sequence[Example],
    base: str,
    trained: set[bytes],
    path: Path,
) -> None:
    def save() -> None:
        with atomic(path) as folder:
            learner.save(folder)
            is_adapter = (folder / "adapter_config.json").exists()
            asked, system = as_trained(settings, train), usual_system_prompt(train)
            store_settings(asked, folder, base if is_adapter else None, system)
            store_ids(trained, folder)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's, which holds local paths.
            # Training changes only the weights, and the owner may have edited the other files.
            for file in list(filter(Path.is_file, folder.rglob("*"))):
                if ".safetensors" not in file.name and (path / file.relative_to(folder)).exists():
                    file.unlink()

    with gathered() if learner.hardware.sharded else nullcontext():
        on_first(save)


def _keep_last(run: Run, loop: Loop, save_model: Callable[[Path], None]) -> str:
    """Too few ratings can hide real learning, so the training is not thrown away."""
    path = run.path / "checkpoints" / f"model-{loop.state.global_step}"
    loop.load_weights(loop.state.global_step)
    save_model(path)
    return f"To try the trained model anyway, use {path}."


def _changes(before: HeldOutMetrics, after: HeldOutMetrics) -> dict[str, Interval | None]:
    return {
        f"{name}_change": change_interval(paired_changes(before.by_prompt[name], values))
        for name, values in after.by_prompt.items()
    }


def _final_results(
    settings: TrainConfig, loop: Loop, validator: Validator, edits: Sequence[str]
) -> Results:
    state, rewards, splits, learner = (
        loop.state,
        loop.rewards,
        validator.splits,
        loop.loader.learner,
    )
    if isinstance(learner, PolicyLearner):
        learner.reference.move_to(None if settings.reference else 0)  # undoes any refresh
    measured_after, later = validator.test(with_kl=True)
    agreement = validator.agreement(is_trained=state.best_step > 0)
    loop.load_weights(0)
    measured_before, earlier = validator.test(with_kl=bool(settings.reference))
    evaluator = validator.evaluator
    before, after = evaluator.scored_together(earlier, later) if evaluator else ([], [])
    gold = validator.gold()
    warnings = [*overlap_warnings(splits, trained_before(settings.model)), *edits]
    if isinstance(learner, PolicyLearner) and trains_on_logs(settings, splits):
        warnings += cut_answer_warnings(learner.policy.codec, splits.train)
    if state.skipped:
        warnings.append(
            f"{state.skipped} updates were skipped: their gradients were not finite. "
            "If that is many, try a lower --lr or --dtype float32."
        )
    notes = []
    if state.global_step < state.max_steps:
        notes.append(
            f"A callback ended the run after {state.global_step} of {state.max_steps} updates."
        )
    if splits.val and not splits.test:
        notes.append("Before and after are measured on the prompts that chose the model.")
    elif validator.rated_split == "val":
        notes.append("--test has no rated answers, so agreement is that of the validation ones.")
    if rewards.failures:
        notes.append(f"A reward failed on {rewards.failures:,} of {rewards.calls:,} answers.")
    facts = reward_facts(rewards)
    if not evaluator:
        facts["gain_reason"] = "A reward model scores answers, and writes none of its own."
    elif rewards.trained and not splits.test:
        facts["gain_reason"] = "No test prompts were held out. Give --test."
    return conclude(
        before=before,
        after=after,
        gold=gold,
        rows=state.log_history,
        before_metrics=measured_before.metrics,
        after_metrics=({} if rewards.trained else agreement.metrics) | measured_after.metrics,
        intervals=agreement.intervals
        | measured_after.intervals
        | _changes(measured_before, measured_after),
        text_metrics=settings.metrics,
        warnings=warnings,
        notes=notes,
        method=settings.definition.name,
        model=settings.model,
        steps=state.global_step,
        best_step=state.best_step,
        select=validator.select if splits.val else None,
        seconds=state.seconds,
        reward_calls=rewards.calls,
        advantages=loop.loader.advantage_stats,
        **facts,
        **(evaluator.description() if evaluator else {}),
    )
