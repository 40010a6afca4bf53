"""The one training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from upweight.errors import UserError
from upweight.evaluation.intervals import change_interval, paired_changes
from upweight.evaluation.records import Output
from upweight.losses.records import Loss, LossFunction
from upweight.models.layers.adapters import lora_dropout
from upweight.rewards.total import Rewards
from upweight.runtime import processes
from upweight.runtime.interrupts import deferred_interrupts
from upweight.runtime.terminal import counted
from upweight.settings.optimizer import OptimizerSettings
from upweight.trainer_state import Callback, TrainerState
from upweight.training.checkpoints import Checkpoints
from upweight.training.display import Display
from upweight.training.gradient import accumulate
from upweight.training.keeping import Keeper
from upweight.training.loader import Loader, Update
from upweight.training.metrics_log import MetricsLog
from upweight.training.optimizer import build_optimizer, lr_factor, page_again
from upweight.training.weights import TrainedWeights

_SKIPPED_STREAK_LIMIT = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """What was measured on the validation prompts."""

    metrics: Mapping[str, float]
    score: float
    """The metric that chooses the best model, signed so that higher is better."""
    answers: Sequence[Output] = ()
    to_beat: float | None = None
    """If given, later models need only beat this, and not `score`."""
    by_prompt: Mapping[str, float] = field(default_factory=dict)
    """The values of which `score` is the mean, if it is one."""


@dataclass
class Loop:
    """Makes a loader's updates, validates, and saves all that a resume needs."""

    loader: Loader
    loss: LossFunction
    rewards: Rewards
    settings: OptimizerSettings
    """With the learning rate settled."""
    state: TrainerState
    checkpoints: Checkpoints
    metrics_log: MetricsLog
    validate: Callable[[int], Validation] | None = None
    save_every: int | None = None
    after_save: Callable[[int], None] | None = None
    dropout: bool = False
    callbacks: Sequence[Callback] = ()
    keeper: Keeper | None = None

    def __post_init__(self) -> None:
        self._schedule, hardware = self.loader.schedule, self.loader.learner.hardware
        self._weights = TrainedWeights(self.loader.learner.parameters())
        self._peak_lr = self.settings.lr or 0.0
        self._optimizer = build_optimizer(self._weights.parts, self.settings, self._peak_lr)
        self._scaler = torch.GradScaler(
            hardware.device.type, 2.0**10, enabled=hardware.dtype == torch.float16
        )
        self._logged_rows = 0
        self._display = Display(self.state)

    def prepare(self, resume: bool, upgrade: Callable[[Any], Any] = dict) -> None:
        """Take up the last checkpoint if asked to, and let the loader get ready.

        `upgrade` brings a checkpoint's state to the present format.
        """
        if resume and self.checkpoints.has_lost(0):
            log.warning("The starting weights were damaged, and are taken from the model again.")
            self.checkpoints.save_weights(0, self._weights.stored())
        if saved := resume and self.checkpoints.latest_state():
            self._resume(upgrade(saved))
        else:
            self.checkpoints.clear()
            self.checkpoints.save_weights(0, self._weights.stored())
        self.loader.prepare(self.state.global_step)
        if self._schedule.total_steps != self.state.max_steps:  # It is asked to go further.
            self.state.stopped = False
        self._track_schedule()

    def run(self, config: Mapping[str, Any]) -> None:
        """Train to the end, and leave the best weights in the model. Trackers get `config`."""
        self.state.log_history = self.metrics_log.open(self._logged_rows, config)
        try:
            self._train()
        finally:
            self.metrics_log.close()
        self._weights.release_gradients()
        if self._peak_lr and not self.state.skipped and self.loader.is_unmoved:
            log.warning(
                "No update had anything to learn, so the model is as it was: no answer scored "
                "above another, and any teacher or reference equals the model within rounding."
            )
        if self.validate is None:
            self.state.best_step = self.state.global_step
        self.load_weights(self.state.best_step)

    def load_weights(self, step: int) -> None:
        self._weights.load(self.checkpoints.weights(step))
        self.loader.is_unmoved = step <= self.state.unmoved_steps

    def _train(self) -> None:
        state = self.state
        self._validate_and_save()
        began = time.perf_counter() - state.seconds
        with deferred_interrupts() as interrupted, self._display:
            while not self._is_done and not interrupted():
                started = time.perf_counter()
                with self._saving_on_failure():
                    update = self.loader.update(state.global_step)
                metrics = self._apply(update)
                state.global_step += 1
                state.seconds = time.perf_counter() - began
                self._track_schedule()
                self._display.count(update.tokens, time.perf_counter() - started)
                metrics |= {"seconds": state.seconds, "max_steps": state.max_steps}
                with self._saving_on_failure():
                    self._log(metrics, update.samples)
                self._stop_if_diverged()
                if not interrupted():
                    self._validate_and_save()
            if interrupted():
                self._save(announce=True)
                raise KeyboardInterrupt

    def _apply(self, update: Update) -> dict[str, Any]:
        """One optimizer update. Returns its row of metrics."""
        state, learner = self.state, self.loader.learner
        lr = self._peak_lr * lr_factor(state.global_step, state.max_steps, self.settings)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        seed = hash((self._schedule.seed, state.global_step))

        def loss(batch: Any) -> Loss:
            return self.loss(batch.without_noise(update.idle) if update.idle else batch)

        # Dropout spans the backward passes too, since they may repeat the forward ones.
        with lora_dropout(learner.model) if self.dropout else nullcontext():
            metrics = accumulate(learner, update, loss, self._weights, self._scaler, seed)
        # Before the model has moved, the KL's gradient would be only rounding.
        if self.keeper and self.keeper.weight and not self.loader.is_unmoved:
            kept = self.keeper.learner, self.keeper.update(state.global_step), self.keeper.loss
            with self._weights.adding_gradients():
                metrics["keep_kl"] = accumulate(*kept, self._weights, self._scaler, seed)["kl"]
        self._scaler.unscale_(self._optimizer)
        grad_norm = self._weights.clip_gradients(self.settings.max_grad_norm or math.inf)
        if math.isfinite(grad_norm) and math.isfinite(metrics["loss"]):
            if grad_norm:  # Without one, momentum and weight decay would still move the weights.
                self._scaler.step(self._optimizer)
                self.loader.is_unmoved &= not lr
            self._scaler.update()
            state.skipped_streak = 0
        else:
            log.warning("Skipped update %d: its gradient is not finite.", state.global_step + 1)
            state.skipped += 1
            state.skipped_streak += 1
            # Not left to the scaler, which would see only this process's shards.
            self._scaler.update(self._scaler.get_scale() / 2)
        state.unmoved_steps += self.loader.is_unmoved
        self.loader.after_update(metrics)
        own = {"grad_norm": grad_norm, "lr": lr, "skipped": state.skipped}
        return {**metrics, **update.metrics, **own}

    @property
    def _is_done(self) -> bool:
        return self.state.stopped or self.state.global_step >= self.state.max_steps

    def _track_schedule(self) -> None:
        self.state.max_steps = self._schedule.total_steps
        self.state.epoch = self.state.global_step / self._schedule.steps_per_epoch

    def _log(self, metrics: Mapping[str, Any], samples: Sequence[Output]) -> None:
        row = self.metrics_log.add({"step": self.state.global_step, **metrics}, samples)
        self.state.log_history.append(row)
        self._display.show(row, samples)
        if self.callbacks:
            stops = processes.on_first(
                lambda: [_is_true(call(dict(row))) for call in self.callbacks]
            )
            self.state.stopped |= any(stops)

    def _validate_and_save(self) -> None:
        state, step, improved = self.state, self.state.global_step, False
        due = self._is_done or step % self._schedule.eval_every == 0
        if self.validate and due and state.validated_step != step:
            with self._saving_on_failure():
                improved = self._record(self.validate(step))
        if self._is_done or improved or step % (self.save_every or self._schedule.eval_every) == 0:
            self._save()

    def _record(self, validation: Validation) -> bool:
        """Log a validation, and say whether it is the best so far."""
        state, step = self.state, self.state.global_step
        if step == 0:
            state.start_scores = dict(validation.by_prompt)
        elif state.best_step == 0 and self._may_equal_start(validation):
            state.best_score = None
        improved = state.best_score is None or validation.score > state.best_score
        if improved:
            self.checkpoints.save_weights(step, self._weights.stored())
            self.loader.after_new_best(step, validation.score)
            to_beat = validation.score if validation.to_beat is None else validation.to_beat
            state.best_step = step
            state.best_score = (
                to_beat if state.best_score is None else max(to_beat, state.best_score)
            )
            self._track_schedule()
        state.validated_step = step
        metrics = {f"val/{name}": value for name, value in validation.metrics.items()}
        self._log(metrics, validation.answers)
        return improved

    def _may_equal_start(self, validation: Validation) -> bool:
        """Training is not thrown away for want of evidence, only where it is shown to do harm."""
        changes = paired_changes(self.state.start_scores, validation.by_prompt)
        if not changes or self.loader.is_unmoved or not math.isfinite(validation.score):
            return False
        return (change := change_interval(changes)) is None or change.high >= 0

    def _stop_if_diverged(self) -> None:
        if self.state.skipped_streak >= min(_SKIPPED_STREAK_LIMIT, self.state.max_steps):
            raise UserError(
                f"The last {counted(self.state.skipped_streak, 'gradient')} were not finite. "
                "Start anew in another --out, with a lower --lr or with --dtype float32."
            )

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Rewards and callbacks can fail, and the training so far must outlive them."""
        try:
            yield
        except Exception as error:
            # Saving takes all processes, and only a user's mistake is raised in all.
            if self.state.global_step and (isinstance(error, UserError) or processes.count() == 1):
                self._save(announce=True)
            raise

    def _save(self, announce: bool = False) -> None:
        state, step = self.state, self.state.global_step
        if step != state.best_step:
            self.checkpoints.save_weights(step, self._weights.stored())
        saved = {
            "trainer": vars(state) | {"log_history": []},  # metrics.jsonl has the rows
            "logged_rows": self.metrics_log.commit(),
            "optimizer": self._weights.stored_state(self._optimizer),
            "scaler": self._scaler.state_dict(),
            "loader": self.loader.state(),
            "rewards": self.rewards.state(),
        }
        if self.after_save and step:
            self.after_save(step)
        pinned = {0, *self.loader.learner.pinned_steps()}
        self.checkpoints.save_state(step, saved, pinned, state.best_step)
        if announce:
            log.warning("Saved after update %d. Continue with --resume.", step)

    def _resume(self, saved: Mapping[str, Any]) -> None:
        state = self.state
        vars(state).update(saved["trainer"])  # in place, since rewards hold it too
        self._logged_rows = saved["logged_rows"]
        self.load_weights(state.global_step)
        self._weights.load_state(self._optimizer, saved["optimizer"])
        page_again(self._optimizer)
        self._scaler.load_state_dict(saved["scaler"])
        self.loader.load_state(saved["loader"])
        self.rewards.load_state(saved["rewards"])
        log.info("Resuming after update %d.", state.global_step)
        if self.checkpoints.has_lost(best := state.best_step):
            log.warning("Update %d's weights are damaged, so the best is chosen anew.", best)
            state.best_step, state.best_score = state.global_step, None


def _is_true(result: Any) -> bool:
    """NumPy's and torch's too, but not a count such as `file.write` returns."""
    return (result.tolist() if hasattr(result, "tolist") else result) is True
