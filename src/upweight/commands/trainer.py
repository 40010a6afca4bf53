"""Building what a plan describes: the model, a loader, a loss and measures, around one loop."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from upweight.commands.measuring import final_results, trained_step, validator_for
from upweight.commands.publish import ModelWriter, Outcome
from upweight.data.records import as_messages
from upweight.evaluation.trained_prompts import ids_of
from upweight.methods.config import TrainConfig
from upweight.models.reference import Reference
from upweight.models.storage.source import ModelSource
from upweight.planning import migration
from upweight.planning.micro_batch import with_micro_batch
from upweight.planning.plan import Plan, store_plan
from upweight.planning.run_identity import note_edited_code, note_models
from upweight.planning.starting_models import as_begun, signatures
from upweight.planning.stored_runs import trained_before
from upweight.rewards.catalog import load_rewards
from upweight.runtime.cache import Cache
from upweight.runtime.processes import on_first
from upweight.runtime.terminal import counted
from upweight.settings.optimizer import OptimizerSettings
from upweight.sources.source import RunInputs
from upweight.trainer_state import Callback, TrainerState
from upweight.training.checkpoints import Checkpoints
from upweight.training.keeping import Keeper
from upweight.training.learner import PolicyLearner
from upweight.training.loop import Loop
from upweight.training.metrics_log import MetricsLog
from upweight.training.run_folder import reopen
from upweight.training.trackers import Trackers
from upweight.training.validation import Validator

_WORTH_COLLECTING = 10**7
"""Weights. With torch and transformers imported, a collection is slow."""

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """A plan with its model loaded."""

    plan: Plan
    settings: TrainConfig
    """The plan's, with each model named by the folder that holds it as the run began with it."""
    loop: Loop
    validator: Validator
    writer: ModelWriter

    def run(self) -> Outcome:
        """Train to the end, and measure the best model against the starting one."""
        plan, loop, state = self.plan, self.loop, self.loop.state
        resolved, method = plan.settings.resolved(), plan.settings.definition
        note_models(plan.run, signatures(self.settings))
        loop.prepare(plan.is_resumed, partial(migration.current_state, warnings=plan.warnings))
        edits = note_edited_code(plan.run, resolved, state.global_step)
        reopen(plan.run)  # First, or a kill would leave a finished run that claims more steps.
        store_plan(plan)
        name = method.name + "".join(f" ({alias})" for alias in method.aliases)
        updates = counted(state.max_steps, "update")
        log.info(f"{name}: {updates}, with batch size {plan.settings.batch_size}.")
        loop.run(resolved)
        if 0 < state.best_step < state.global_step:
            log.info(
                "Keeping the model of update %d, which did best in validation.", state.best_step
            )
        # An earlier result stays beside its own verdict. Otherwise, no outage may cost the model.
        if is_first := not on_first(lambda: plan.run.has_results):
            self.writer.write(plan.run.model)
        results = final_results(self.settings, loop, self.validator, [*plan.warnings, *edits])
        delivered = results.summary.best_step or 0
        if not is_first or delivered != state.best_step:
            self._save(delivered, plan.run.model)
        if delivered == 0 and (step := trained_step(state)):
            self._save(step, folder := plan.run.path / "checkpoints" / f"model-{step}")
            results.summary.notes.append(f"To try the trained model anyway, use {folder}.")
        return Outcome(results, self.writer.base)

    def _save(self, step: int, folder: Path) -> None:
        self.loop.load_weights(step)
        self.writer.write(folder)


@contextmanager
def build(plan: Plan, callbacks: Sequence[Callback]) -> Iterator[Trainer]:
    """On leaving, its background work has ended and its memory is free."""
    with ExitStack() as opened:
        trainer = _trainer(plan, callbacks)
        loader = trainer.loop.loader
        if isinstance(loader.learner, PolicyLearner):
            opened.callback(loader.learner.generator.close)
        opened.callback(loader.close)
        yield trainer
    is_large = loader.learner.model.num_parameters() > _WORTH_COLLECTING
    vars(trainer).clear()  # The caller still holds it.
    del loader
    if is_large:
        gc.collect()  # Fused layers refer to themselves, and a later stage needs their memory.


def _trainer(plan: Plan, callbacks: Sequence[Callback]) -> Trainer:
    run, splits, settings = plan.run, plan.splits, as_begun(plan)
    source, model, state = settings.definition.source, ModelSource.find(settings), TrainerState()
    cache = Cache(settings.cache_dir or run.path / "cache")
    rewards = load_rewards(settings, splits.train, cache, settings.device, state)
    sized = with_micro_batch(settings, splits)
    if sized is not settings:
        log.info("Free memory allows --micro-batch-tokens %d.", sized.micro_batch_tokens)
    torch.manual_seed(settings.seed)
    loader = source.open(RunInputs(sized, model, splits, rewards, cache))
    loss = settings.loss_function()
    weights = sum(parameter.numel() for parameter in loader.learner.parameters().values())
    log.info(
        f"Training {counted(weights, 'weight')} of {settings.model} on {loader.learner.hardware}."
    )
    if settings.lora_dropout and source.has_ratios(settings):
        log.info("--lora-dropout is ignored: it would disturb %s's ratios.", settings.method)
    trained = trained_before(settings.model) | ids_of(splits.train)
    checkpoints, learner = Checkpoints.of_run(settings.out), loader.learner
    start, keeper = None, None
    if isinstance(learner, PolicyLearner):
        start = Reference(learner.policy, checkpoints.weights)
    validator = validator_for(plan, loader, loss, rewards, cache, trained, start)
    writer = ModelWriter(loader.learner, settings, splits.train, model.base, trained)

    def keep_model(step: int) -> None:
        writer.write(run.path / "checkpoints" / f"model-{step}")

    if isinstance(learner, PolicyLearner) and start and "keep" in plan.sources:
        kept = plan.sources["keep"]
        if any(map(learner.policy.codec.is_chat, splits.train)):  # A chat model's jobs are chats.
            kept = [replace(one, prompt=as_messages(one.prompt)) for one in kept]
        keeper = Keeper(learner, start, kept)
    loop = Loop(
        loader,
        loss,
        rewards,
        settings.model_copy(update={"lr": settings.peak_lr}).part(OptimizerSettings),
        state,
        checkpoints,
        MetricsLog(run.path, Trackers(run.path, settings.trackers, settings.keep_rollouts)),
        validate=validator.validate if splits.val and plan.select else None,
        save_every=settings.save_every,
        after_save=keep_model if settings.keep_models else None,
        dropout=bool(settings.lora_dropout) and not source.has_ratios(settings),
        callbacks=callbacks,
        keeper=keeper,
    )
    return Trainer(plan, settings, loop, validator, writer)
