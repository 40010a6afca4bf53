"""The one training loop."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from upweight.errors import UserError
from upweight.losses.records import Mean
from upweight.progress import progress
from upweight.settings.train import TrainSettings
from upweight.training.checkpoints import Checkpoints
from upweight.training.interrupts import deferred_interrupts
from upweight.training.method import Trainable, Update
from upweight.training.metrics_log import MetricsLog
from upweight.training.optimizer import build_optimizer, lr_factor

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
        self._parameters = method.parameters()
        self._optimizer = build_optimizer(self._parameters, settings, settings.peak_lr)
        self._scaler = torch.GradScaler(
            method.hardware.device.type, 2.0**10, enabled=method.hardware.dtype == torch.float16
        )
        self._logged_rows = 0
        self.standing = Standing()

    def prepare(self, resume: bool) -> None:
        """Take up the last checkpoint if asked to, and let the method get ready."""
        state = self._checkpoints.latest_state() if resume else None
        if state is None:
            self._checkpoints.clear()
            self._checkpoints.save_weights(0, self._parameters)
        else:
            self.standing = Standing(**state["standing"])
            self._logged_rows = state["logged_rows"]
            self.load_weights(self.standing.step)
            self._optimizer.load_state_dict(state["optimizer"])
            self._scaler.load_state_dict(state["scaler"])
            self._method.load_state(state["method"])
            log.info("Resuming after update %d.", self.standing.step)
        self._method.prepare(self.standing.step)

    def run(self) -> None:
        """Train to the end, and leave the best weights in the model."""
        self._metrics.open(self._logged_rows, self._settings.resolved())
        try:
            self._train()
        finally:
            self._metrics.close()
        self._optimizer.zero_grad()
        if self._validate is None:
            self.standing.best_step = self.standing.step
        self.load_weights(self.standing.best_step)

    def _train(self) -> None:
        standing, method = self.standing, self._method
        self._validate_and_save()
        began = time.perf_counter() - standing.seconds
        bar = progress("Training", method.total_steps, standing.step)
        with deferred_interrupts() as interrupted, bar as advance:
            while standing.step < method.total_steps and not interrupted.is_set():
                with self._saving_on_failure():
                    update = method.update(standing.step)
                figures = self._apply(update)
                standing.step += 1
                standing.seconds = time.perf_counter() - began
                self._metrics.add({"step": standing.step, **figures, "seconds": standing.seconds})
                advance(1)
                self._stop_if_diverged()
                if not interrupted.is_set():
                    self._validate_and_save()
            if interrupted.is_set():
                self._save(announce=True)
                raise KeyboardInterrupt

    def _apply(self, update: Update[Any]) -> dict[str, Any]:
        """One optimizer update. Returns its row of metrics."""
        settings, standing = self._settings, self.standing
        lr = settings.peak_lr * lr_factor(standing.step, self._method.total_steps, settings)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with self._method.training():
            loss, figures = self._backward(update)
        self._scaler.unscale_(self._optimizer)
        limit = settings.max_grad_norm or torch.inf
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), limit)
        if grad_norm.isfinite() and loss.isfinite():
            self._scaler.step(self._optimizer)
            standing.skipped_streak = 0
        else:
            log.warning("Skipped update %d: its gradient is not finite.", standing.step + 1)
            standing.skipped += 1
            standing.skipped_streak += 1
        self._scaler.update()
        self._method.after_update(figures)
        row = {"loss": loss.item(), "grad_norm": grad_norm.item(), "lr": lr}
        return {**row, **figures, **update.figures, "skipped": standing.skipped}

    def _backward(self, update: Update[Any]) -> tuple[torch.Tensor, dict[str, float]]:
        torch.manual_seed(hash((self._settings.seed, self.standing.step)))  # for dropout
        for parameter in self._parameters.values():
            # Zeros, not None: an update in which every weight is zero still moves the optimizer.
            parameter.grad = torch.zeros_like(parameter)
        # The scaler starts on its first use, which such an update would otherwise never make.
        total = self._scaler.scale(torch.zeros((), device=self._method.hardware.device))
        means: dict[str, Mean] = defaultdict(Mean)
        for batch in self._method.micro_batches(update.items):
            loss = self._method.loss([update.items[index] for index in batch])
            share = loss.total / update.denominator
            self._scaler.scale(share).backward()
            total += share.detach()
            for name, mean in loss.figures.items():
                means[name] += mean
        return total, {name: mean.value for name, mean in means.items()}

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
            self._checkpoints.save_weights(step, self._parameters)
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
        except Exception:
            if self.standing.step:
                self._save(announce=True)
            raise

    def _save(self, announce: bool = False) -> None:
        standing = self.standing
        if standing.step != standing.best_step:
            self._checkpoints.save_weights(standing.step, self._parameters)
        state = {
            "standing": asdict(standing),
            "logged_rows": len(self._metrics.rows),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "method": self._method.state(),
        }
        if self._after_save and standing.step:
            self._after_save(standing.step)
        pinned = {0, standing.best_step, *self._method.pinned_steps()}
        self._checkpoints.save_state(standing.step, state, pinned)
        if announce:
            log.warning("Saved after update %d. Continue with --resume.", standing.step)

    @torch.no_grad()
    def load_weights(self, step: int) -> None:
        stored = self._checkpoints.weights(step)
        for name, parameter in self._parameters.items():
            parameter.copy_(stored[name])
