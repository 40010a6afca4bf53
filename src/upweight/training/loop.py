"""The one training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from upweight.errors import UserError
from upweight.runtime import processes
from upweight.runtime.progress import progress
from upweight.settings.train import TrainSettings
from upweight.training.checkpoints import Checkpoints
from upweight.training.gradient import accumulate
from upweight.training.interrupts import deferred_interrupts
from upweight.training.method import Trainable, Update
from upweight.training.metrics_log import MetricsLog
from upweight.training.optimizer import build_optimizer, lr_factor
from upweight.training.weights import TrainedWeights

_SKIPPED_STREAK_LIMIT = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    figures: Mapping[str, float]
    merit: float
    """The selecting figure, signed so that higher is better."""


@dataclass
class Standing:
    """How far the run has come."""

    step: int = 0
    seconds: float = 0.0
    validated_step: int | None = None
    best_step: int = 0
    best_merit: float | None = None
    skipped: int = 0
    skipped_streak: int = 0


class Loop:
    def __init__(
        self,
        method: Trainable[Any],
        settings: TrainSettings,
        checkpoints: Checkpoints,
        metrics: MetricsLog,
        validate: Callable[[int], Validation] | None,
        after_save: Callable[[int], None] | None = None,
    ) -> None:
        self._method = method
        self._settings = settings
        self._checkpoints = checkpoints
        self._metrics = metrics
        self._validate = validate
        self._after_save = after_save
        self._weights = TrainedWeights(method.parameters())
        self._optimizer = build_optimizer(self._weights.parts, settings, settings.peak_lr)
        self._scaler = torch.GradScaler(
            method.hardware.device.type, 2.0**10, enabled=method.hardware.dtype == torch.float16
        )
        self._logged_rows = 0
        self.standing = Standing()

    def prepare(self, resume: bool) -> None:
        """Take up the last checkpoint if asked to, and let the method get ready."""
        if resume and self._checkpoints.has_lost(0):
            log.warning("The starting weights were damaged, and are taken from the model again.")
            self._checkpoints.save_weights(0, self._weights.stored())
        state = self._checkpoints.latest_state() if resume else None
        if state is None:
            self._checkpoints.clear()
            self._checkpoints.save_weights(0, self._weights.stored())
        else:
            self.standing = Standing(**state["standing"])
            self._logged_rows = state["logged_rows"]
            self.load_weights(self.standing.step)
            self._weights.load_state(self._optimizer, state["optimizer"])
            self._scaler.load_state_dict(state["scaler"])
            self._method.load_state(state["method"])
            log.info("Resuming after update %d.", self.standing.step)
            if self._checkpoints.has_lost(best := self.standing.best_step):
                log.warning(
                    "The best weights, of update %d, are damaged. Later ones compete.", best
                )
                self.standing.best_step, self.standing.best_merit = self.standing.step, None
        self._method.prepare(self.standing.step)

    def run(self) -> None:
        """Train to the end, and leave the best weights in the model."""
        self._metrics.open(self._logged_rows, self._settings.resolved())
        try:
            self._train()
        finally:
            self._metrics.close()
        self._weights.release_gradients()
        if self._validate is None:
            self.standing.best_step = self.standing.step
        self.load_weights(self.standing.best_step)

    def _train(self) -> None:
        standing, method = self.standing, self._method
        self._validate_and_save()
        began = time.perf_counter() - standing.seconds
        bar = progress("Training", method.total_steps, standing.step)
        with deferred_interrupts() as interrupted, bar as advance:
            while standing.step < method.total_steps and not interrupted():
                with self._saving_on_failure():
                    update = method.update(standing.step)
                figures = self._apply(update)
                standing.step += 1
                standing.seconds = time.perf_counter() - began
                self._metrics.add({"step": standing.step, **figures, "seconds": standing.seconds})
                advance(1)
                self._stop_if_diverged()
                if not interrupted():
                    self._validate_and_save()
            if interrupted():
                self._save(announce=True)
                raise KeyboardInterrupt

    def _apply(self, update: Update[Any]) -> dict[str, Any]:
        """One optimizer update. Returns its row of metrics."""
        settings, standing = self._settings, self.standing
        lr = settings.peak_lr * lr_factor(standing.step, self._method.total_steps, settings)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        seed = hash((settings.seed, standing.step))
        tally = accumulate(self._method, update, self._weights, self._scaler, seed)
        self._scaler.unscale_(self._optimizer)
        grad_norm = self._weights.clip_gradients(settings.max_grad_norm or math.inf)
        if math.isfinite(grad_norm) and math.isfinite(tally.loss):
            self._scaler.step(self._optimizer)
            self._scaler.update()
            standing.skipped_streak = 0
        else:
            log.warning("Skipped update %d: its gradient is not finite.", standing.step + 1)
            standing.skipped += 1
            standing.skipped_streak += 1
            # Not left to the scaler, which would see only this process's shards.
            self._scaler.update(self._scaler.get_scale() / 2)
        figures = {name: mean.value for name, mean in tally.means.items()}
        self._method.after_update(figures)
        row = {"loss": tally.loss, "grad_norm": grad_norm, "lr": lr}
        return {**row, **figures, **update.figures, "skipped": standing.skipped}

    def _validate_and_save(self) -> None:
        standing, method = self.standing, self._method
        step = standing.step
        at_end = step in (0, method.total_steps)
        due = at_end or step % method.eval_every == 0
        improved = False
        if self._validate and due and standing.validated_step != step:
            with self._saving_on_failure():
                improved = self._record(self._validate(step))
        if at_end or improved or step % (self._settings.save_every or method.eval_every) == 0:
            self._save()

    def _record(self, validation: Validation) -> bool:
        """Log a validation, and say whether it is the best so far."""
        standing, step = self.standing, self.standing.step
        improved = standing.best_merit is None or validation.merit > standing.best_merit
        if improved:
            self._checkpoints.save_weights(step, self._weights.stored())
            self._method.after_new_best(step, validation.merit)
            standing.best_step, standing.best_merit = step, validation.merit
        standing.validated_step = step
        self._metrics.add({"step": step} | {f"val/{k}": v for k, v in validation.figures.items()})
        return improved

    def _stop_if_diverged(self) -> None:
        if self.standing.skipped_streak >= min(_SKIPPED_STREAK_LIMIT, self._method.total_steps):
            raise UserError(
                f"The last {self.standing.skipped_streak} gradients were not finite. "
                "Start anew in another --out, with a lower --lr or with --dtype float32."
            )

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Rewards can fail, and the training so far must outlive them."""
        try:
            yield
        except Exception as error:
            # Saving takes all processes, and only a user's mistake is raised in all.
            if self.standing.step and (isinstance(error, UserError) or processes.count() == 1):
                self._save(announce=True)
            raise

    def _save(self, announce: bool = False) -> None:
        standing = self.standing
        if standing.step != standing.best_step:
            self._checkpoints.save_weights(standing.step, self._weights.stored())
        state = {
            "standing": asdict(standing),
            "logged_rows": self._metrics.commit(),
            "optimizer": self._weights.stored_state(self._optimizer),
            "scaler": self._scaler.state_dict(),
            "method": self._method.state(),
        }
        if self._after_save and standing.step:
            self._after_save(standing.step)
        pinned = {0, *self._method.pinned_steps()}
        self._checkpoints.save_state(standing.step, state, pinned, standing.best_step)
        if announce:
            log.warning("Saved after update %d. Continue with --resume.", standing.step)

    def load_weights(self, step: int) -> None:
        self._weights.load(self._checkpoints.weights(step))
