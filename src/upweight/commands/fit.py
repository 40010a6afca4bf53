"""From checked settings and data to a finished run folder."""

import gc
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from upweight.commands.announce import announce
from upweight.commands.inputs import rewards_for
from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.evaluation.results import Results, conclude
from upweight.methods.base import Job, Method, PolicyMethod
from upweight.methods.catalog import METHODS
from upweight.models.hardware import Hardware
from upweight.models.saving import write_model_card
from upweight.models.signature import signature
from upweight.models.source import ModelSource
from upweight.planning.splits import overlap_warnings, splits_digest
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.runtime.files import atomic
from upweight.runtime.processes import first_only, on_first
from upweight.runtime.shards import gathered
from upweight.settings.train import TrainSettings
from upweight.training.evaluator import reward_facts
from upweight.training.loop import Loop
from upweight.training.metrics_log import MetricsLog, check_trackers
from upweight.training.optimizer import check_optimizer
from upweight.training.run_folder import (
    SplitIdentity,
    claimed,
    require_free,
    require_same_models,
    write_config,
)
from upweight.training.validation import Evidence

_WORTH_COLLECTING = 10**7
"""Weights. With torch and transformers imported, a collection is slow."""

log = logging.getLogger(__name__)


def check_runnable(settings: TrainSettings, splits: Splits) -> None:
    """The checks that need torch, but no model."""
    METHODS[settings.method].check(settings, splits)
    check_optimizer(settings, sharded=Hardware.choose(settings).sharded)
    check_trackers(settings.trackers)


def fit(run: Run, settings: TrainSettings, splits: Splits, messages: Sequence[str]) -> None:
    """`messages` were printed before the folder was this run's to write, and open its log."""
    sources = {"model": ModelSource.find(settings)}
    if settings.reference:
        sources["reference"] = ModelSource.find(settings.with_model(settings.reference))
    parts = {"train": splits.train, "val": splits.val, "test": splits.test}
    with claimed(run, {name: _identity(examples) for name, examples in parts.items()}):
        require_free(run, settings.resolved(), settings.resume)  # One may have begun meanwhile.
        if on_first(lambda: run.finished):
            log.info("%s is already finished.", run.path)
            return
        _open_log(run, messages)
        method = _build_method(run, settings, sources["model"], splits)
        require_same_models(run, {key: signature(source) for key, source in sources.items()})
        _train(run, method)
    is_large = sum(weight.numel() for weight in method.model.parameters()) > _WORTH_COLLECTING
    del method
    if is_large:
        gc.collect()  # Fused layers refer to themselves, and a later stage needs their memory.


def _identity(examples: Sequence[Example]) -> SplitIdentity:
    answers = sum(len(example.completions) for example in examples)
    return {"prompts": len(examples), "answers": answers, "digest": splits_digest(Splits(examples))}


@first_only
def _open_log(run: Run, messages: Sequence[str]) -> None:
    with (run.path / "train.log").open("a", encoding="utf-8") as file:
        file.writelines(messages)


def _build_method(
    run: Run, settings: TrainSettings, source: ModelSource, splits: Splits
) -> Method[Any]:
    cache = Cache(settings.cache_dir or run.path / "cache")
    rewards = rewards_for(settings, splits.train, cache, settings.device)
    torch.manual_seed(settings.seed)
    method = METHODS[settings.method](Job(settings, source, splits, rewards, cache))
    weights = sum(parameter.numel() for parameter in method.parameters().values())
    log.info(f"Training {weights:,} weights of {settings.model} on {method.hardware}.")
    if settings.lora_dropout and not settings.dropout_applies:
        log.info("--lora-dropout is ignored: it would disturb %s's ratios.", settings.method)
    return method


def _train(run: Run, method: Method[Any]) -> None:
    settings, job = method.settings, method.job
    evidence = Evidence(method)
    metrics = MetricsLog(run.path, settings.trackers)
    validate = evidence.validate if job.splits.val else None
    keep = partial(_keep_model, run, method) if settings.keep_models else None
    loop = Loop(method, settings, job.checkpoints, metrics, validate, keep)
    # Until the run has begun, its settings are free to change.
    loop.prepare(settings.resume and on_first(lambda: run.begun))
    write_config(run, settings.resolved())
    log.info("%s: %d updates of %d.", settings.method, method.total_steps, settings.batch_size)
    loop.run()
    _save_model(method, run.model)
    _publish(run, job, _judge(method, loop, evidence, metrics))


@first_only
def _publish(run: Run, job: Job, results: Results) -> None:
    facts = {key: job.settings.resolved()[key] for key in ("method", "model", "data", "seed")}
    write_model_card(run.model, job.source.base, facts, results.summary.verdict)
    results.save(run.path)
    announce(results.summary)
    log.info("Model: %s\nReport: %s", run.model, run.report)


def _keep_model(run: Run, method: Method[Any], step: int) -> None:
    _save_model(method, run.path / "checkpoints" / f"model-{step}")


def _save_model(method: Method[Any], path: Path) -> None:
    def save() -> None:
        with atomic(path) as folder:
            method.save(folder)

    with gathered() if method.hardware.sharded else nullcontext():
        on_first(save)


def _judge(method: Method[Any], loop: Loop, evidence: Evidence, metrics: MetricsLog) -> Results:
    settings, job, standing = method.settings, method.job, loop.standing
    if isinstance(method, PolicyMethod):
        method.reference.move_to(None if settings.reference else 0)  # undoes any refresh
    after = evidence.portrait(with_kl=True)
    loop.load_weights(0)
    before = evidence.portrait(with_kl=bool(settings.reference))
    gold = evidence.gold()
    warnings = overlap_warnings(job.splits)
    if standing.skipped:
        warnings.append(f"{standing.skipped} updates were skipped for non-finite gradients.")
    notes = []
    if job.splits.val and not job.splits.test:
        notes.append("Before and after are measured on the prompts that chose the model.")
    if failures := job.rewards.failures:
        notes.append(f"A reward failed on {failures:,} of {job.rewards.calls:,} answers.")
    facts = reward_facts(job.rewards)
    if not evidence.evaluator:
        facts["gain_reason"] = "A reward model scores answers, and writes none of its own."
    elif job.rewards.trained and not job.splits.test:
        facts["gain_reason"] = "No test prompts were held out. Give --test."
    return conclude(
        before=before.outputs,
        after=after.outputs,
        gold=gold,
        rows=metrics.rows,
        before_figures=before.measured.figures,
        after_figures=after.measured.figures,
        intervals=after.measured.intervals,
        text_metrics=settings.metrics,
        warnings=warnings,
        notes=notes,
        method=settings.method,
        model=settings.model,
        steps=standing.step,
        best_step=standing.best_step,
        select=evidence.select if job.splits.val else None,
        seconds=standing.seconds,
        reward_calls=job.rewards.calls,
        advantages=method.advantage_stats,
        **facts,
        **(evidence.evaluator.description() if evidence.evaluator else {}),
    )
