"""`train`: from settings to a finished run folder."""

import logging
from pathlib import Path
from typing import Any

import torch
import yaml

from upweight.cache import Cache
from upweight.data.splits import Splits
from upweight.evaluation.metrics import require_metrics
from upweight.evaluation.results import Results, conclude
from upweight.files import atomic
from upweight.methods.base import Job, Method, PolicyMethod
from upweight.methods.catalog import METHODS
from upweight.models.hardware import Hardware
from upweight.models.saving import write_model_card
from upweight.models.source import Source
from upweight.pipelines.announce import announce
from upweight.pipelines.evidence import Evidence
from upweight.pipelines.examiner import require_knowledge
from upweight.pipelines.splits import overlap_warnings, read_splits, splits_digest
from upweight.rewards.catalog import check_rewards
from upweight.rewards.total import load_rewards
from upweight.run import Run
from upweight.settings.train import TrainSettings
from upweight.training.loop import Loop
from upweight.training.metrics_log import MetricsLog, check_trackers
from upweight.training.optimizer import check_optimizer
from upweight.training.run_folder import claimed, require_free, write_config

log = logging.getLogger(__name__)


def train(settings: TrainSettings, shares_folder: bool = False) -> Run:
    """With `shares_folder`, the caller has checked `out` and put files of its own there."""
    run = Run(Path(settings.out).expanduser())
    if not shares_folder:
        require_free(run, settings.resolved(), settings.resume)
    check_settings(settings)
    splits, description = read_splits(settings)
    METHODS[settings.method].check(settings, splits)
    require_knowledge(settings.knowledge_column, splits.test or splits.val)
    if settings.dry_run:
        log.info("\n".join([yaml.safe_dump(settings.resolved(), sort_keys=False), *description]))
        return run
    source = Source.find(settings)
    with claimed(run, splits_digest(splits)):
        if run.finished:
            log.info("%s is already finished.", run.path)
            return run
        log.info("\n".join(description))
        _train(run, _build_method(run, settings, source, splits))
    return run


def check_settings(settings: TrainSettings) -> None:
    """Everything that can be refused without the data or a model."""
    check_optimizer(settings)
    check_rewards(settings.reward)
    check_trackers(settings.trackers)
    require_metrics(settings.metrics)
    Hardware.choose(settings)


def _build_method(run: Run, settings: TrainSettings, source: Source, splits: Splits) -> Method[Any]:
    cache = Cache(Path(settings.cache_dir or run.path / "cache").expanduser())
    corpus = [one.text for example in splits.train for one in example.completions]
    rewards = load_rewards(settings.reward, corpus=corpus, cache=cache, device=settings.device)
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
    loop = Loop(method, settings, job.checkpoints, metrics, validate)
    loop.prepare(settings.resume)
    write_config(run, settings.resolved())
    log.info("%s: %d updates of %d.", settings.method, method.total_steps, settings.batch_size)
    loop.run()
    with atomic(run.model) as folder:
        method.save(folder)

    results = _judge(method, loop, evidence, metrics)
    facts = {key: settings.resolved()[key] for key in ("method", "model", "data", "seed")}
    write_model_card(run.model, job.source.base, facts, results.summary.verdict)
    results.save(run.path)
    announce(results.summary)
    log.info("Model: %s\nReport: %s", run.model, run.report)


def _judge(method: Method[Any], loop: Loop, evidence: Evidence, metrics: MetricsLog) -> Results:
    settings, job, standing = method.settings, method.job, loop.standing
    if isinstance(method, PolicyMethod):
        method.reference.move_to(None if settings.reference else 0)  # undoes any refresh
    after = evidence.portrait(with_kl=True)
    loop.load_weights(0)
    before = evidence.portrait()
    warnings = overlap_warnings(job.splits)
    if standing.skipped:
        warnings.append(f"{standing.skipped} updates were skipped for non-finite gradients.")
    notes = []
    if job.splits.val and not job.splits.test:
        notes.append("Before and after are measured on the prompts that chose the model.")
    if failures := job.rewards.failures:
        notes.append(f"A reward failed on {failures:,} of {job.rewards.calls:,} answers.")
    reason = "No test prompts were held out. Give --test." if job.rewards.trained else None
    return conclude(
        before=before.outputs,
        after=after.outputs,
        gold=evidence.gold(),
        rows=metrics.rows,
        before_figures=before.measured.figures,
        after_figures=after.measured.figures,
        intervals=after.measured.intervals,
        report_only=[name for name in job.rewards.names if name not in job.rewards.trained],
        text_metrics=settings.metrics,
        gain_reason=None if job.splits.test else reason,
        warnings=warnings,
        notes=notes,
        method=settings.method,
        model=settings.model,
        steps=standing.step,
        best_step=standing.best_step,
        select=evidence.select if job.splits.val else None,
        seconds=standing.seconds,
        advantages=method.advantage_stats,
        **(evidence.examiner.description() if evidence.examiner else {}),
    )
