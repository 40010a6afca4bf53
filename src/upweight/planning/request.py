"""What a user asks `train` for, checked as far as it can be without reading any data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.planning.changes import require_same_settings
from upweight.planning.episodes import for_episodes
from upweight.planning.merging import train_settings
from upweight.planning.plan import load_plan
from upweight.planning.stored_runs import has_settings, stored_settings_of
from upweight.run import Run
from upweight.settings.base import overlay
from upweight.training.run_folder import require_free

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """A recipe with its flags. For a run that has begun, `settings` are already complete."""

    values: Values
    settings: TrainConfig
    stored: Values | None = None
    """The settings that the run began with, if it has."""

    @classmethod
    def of(cls, values: Values) -> Self:
        run = Run.at(str(values.get("out")))
        resumes = values.get("resume") and values.get("out")
        if resumes and has_settings(run) and (run.begun or not values.get("model")):
            stored = stored_settings_of(run)
            completed = overlay(_given(stored), _given(values))
            if run.begun:
                settings = _with_stored_outputs(TrainConfig.of(completed), stored)
                return cls(values, for_episodes(settings), stored)
            values = completed  # Until its first update, a run may still change.
        if resumes and not values.get("model"):
            raise UserError(f"{run} holds no run to resume. Check --out, or repeat the command.")
        return cls(values, for_episodes(train_settings(values)))

    def with_values(self, chosen: Values) -> TrainConfig:
        """A task has defaults for each method, so a choice is laid over the request's values."""
        if not chosen:
            return self.settings
        return for_episodes(train_settings({**self.values, **chosen}))

    @property
    def run(self) -> Run:
        return Run.at(self.settings.out)

    @property
    def goes_further(self) -> bool:
        """Whether it asks for more steps or epochs than the run had."""
        if not self.stored:
            return False
        steps, epochs = self.stored.get("steps"), self.stored.get("epochs")
        if self.settings.steps:
            steps = steps or (self.run.summary["steps"] if self.run.finished else None)
            return self.settings.steps > (steps or self.settings.steps)
        return not steps and (self.settings.epochs or 1) > (epochs or 1)

    def require_possible(self, is_whole: bool = False) -> None:
        """Refuse a folder that holds something else, or a run with other settings.

        If the request `is_whole`, as a stage's is, a setting that it has dropped is a change too.
        """
        run, now = self.run, self.settings.resolved()
        require_free(run, now, bool(self.stored), self.goes_further or not run.finished)
        if not self.stored:
            return
        fields, given = type(self.settings).model_fields, _given(self.values)
        was = {key: self.stored.get(key, fields[key].default) for key in now}
        asked = {key: now[key] for key in now if key in given}
        if was["data"] == str(Path(str(now["data"])).expanduser().absolute()):
            asked.pop("data", None)  # A file that is gone has no absolute path in the settings.
        if is_whole and (plan := load_plan(run)):
            asked |= {key: None for key in plan.asked if key in now and key not in given}
        if self.goes_further:
            self._require_extensible()
            asked = {key: value for key, value in asked.items() if key not in ("steps", "epochs")}
        require_same_settings(run.path, was, asked)

    def _require_extensible(self) -> None:
        path = self.run.path
        if self.settings.rounds:
            reason = "its updates were divided among its --rounds"
        elif not any(path.glob("checkpoints/state-*.safetensors")):
            reason = "its checkpoints are gone"
        else:
            return
        raise UserError(
            f"Cannot train {path} for longer: {reason}. "
            f"Start from its model instead, with --model {path} and another --out."
        )


def asked_keys(values: Values) -> list[str]:
    return sorted(_given(values))


def _given(values: Values) -> dict[str, Any]:
    return {k: v for k, v in values.items() if v is not None and (k, v) != ("method", "auto")}


def _with_stored_outputs(settings: TrainConfig, stored: Values) -> TrainConfig:
    """A reward that is named again without its `output` has the one that was chosen for it."""
    rewards = [
        spec.as_logit()
        if not spec.output and spec.as_logit().anchored().model_dump() in stored.get("reward", ())
        else spec
        for spec in settings.reward
    ]
    return settings.model_copy(update={"reward": rewards})
