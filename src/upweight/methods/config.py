"""A run's settings together with its method, whose own settings and defaults they take on."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import create_model

from upweight.errors import UserError
from upweight.losses.policy_gradient import is_advantage_weighted
from upweight.losses.records import Loss, LossFunction, Mean
from upweight.methods.method import Method
from upweight.methods.registry import find_method, refused_keys, registered
from upweight.runtime.user_code import UNSAVED
from upweight.settings import trl
from upweight.settings.base import Settings, anchored, flag, overlay
from upweight.settings.run import RunSettings
from upweight.settings.train import TrainSettings

_PLACES = (
    *("model", "base_model", "tokenizer", "reference", "critic", "teacher", "image_features"),
    *("data", "val", "test", "keep", "out", "cache_dir"),
)
_LOGGED_ELSEWHERE = (
    *("loss", "step", "grad_norm", "lr", "seconds", "skipped"),
    *("reward", "length", "entropy", "stop_rate", "weight", "rollout", "round"),
)
_NOT_PLACES = (None, "none", "shared", "separate")


class TrainConfig(TrainSettings):
    """Checked and complete settings. `of` gives a subclass that has the losses' fields too."""

    _method: Method | None = None

    @staticmethod
    def of(values: Mapping[str, Any]) -> "TrainConfig":
        """Validate a user's values, or raise a `UserError`."""
        method = find_method(given := values.get("method"))
        name = method.name if method else "auto"
        if method and method not in registered().values():
            name = UNSAVED + name if given is method else anchored(str(given))
        kind = config_class(method)
        stated = {key: value for key, value in values.items() if value is not None}
        stated["method"] = name
        config = kind.parse({**values, **overlay(_constants(method), stated)})
        # auto refuses nothing, since a method's own setting is a reason to choose that method.
        if method:
            named = {key for key, value in stated.items() if value != []}
            for key in sorted(refused_keys(method, config.rounds) & named):
                hint = f" Did you mean {flag('eval_' + key)}?" * (key in ("samples", "temperature"))
                hint += trl.beta_hint(method.takes()) * (key == "beta")
                raise UserError(f"{method.name} does not take {flag(key)}. Leave it out.{hint}")
            config = kind.parse({**values, **overlay(method.defaults_for(dict(config)), stated)})
            config._method = method
            config.loss_settings()
        config.require_valid()
        return config

    def require_valid(self) -> None:
        own = self._method.source.rules(self) if self._method else []
        for is_broken, message in self.rules() + own:
            if is_broken:
                raise UserError(message)

    @property
    def definition(self) -> Method:
        assert self._method, "auto has yet to choose"
        return self._method

    @property
    def is_advantage_weighted(self) -> bool:
        return is_advantage_weighted(self.definition.loss)

    def loss_settings(self) -> Settings:
        kind = self.definition.settings
        return kind.parse({key: getattr(self, key) for key in kind.model_fields})

    def loss_function(self) -> LossFunction:
        """The method's loss with its settings."""
        method, settings = self.definition, self.loss_settings()

        def compute(batch: Any) -> Loss:
            loss = method.loss(batch, settings)
            if (
                not isinstance(loss, Loss)
                or loss.total.ndim
                or loss.per not in ("example", "token")
            ):
                raise UserError(
                    f"The loss of {method.name} must return Loss(losses.sum()), "
                    "with per='example' or 'token'."
                )
            for name, mean in loss.metrics.items():
                if not isinstance(mean, Mean) or name in _LOGGED_ELSEWHERE:
                    raise UserError(
                        f"{method.name} cannot log {name!r}. Give a metric as Mean.of(values), "
                        f"under a name other than {', '.join(_LOGGED_ELSEWHERE)}."
                    )
            return loss

        return compute

    def resolved(self) -> dict[str, Any]:
        """Every setting that the method takes, as a recipe that repeats the run from anywhere."""
        refused = refused_keys(self._method, self.rounds) if self._method else ()
        left_out = {"resume", "dry_run", "processes", *refused}
        settled = {"lr": self.peak_lr, "reward": [spec.anchored() for spec in self.reward]}
        values = self.model_copy(update=settled).model_dump(mode="json", exclude=left_out)
        for key in _PLACES:
            if values.get(key) not in _NOT_PLACES:
                values[key] = anchored(values[key])
        return {key: values[key] for key in RunSettings.model_fields if key in values} | values


def config_class(method: Method | None = None) -> type[TrainConfig]:
    """With the fields of every registered method's loss, and of this one if it is a user's own."""
    return _config_class(None if method in registered().values() else method)


@cache
def _config_class(own: Method | None) -> type[TrainConfig]:
    fields = {
        key: it for one in registered().values() for key, it in one.settings.model_fields.items()
    }
    fields = {key: field for key, field in fields.items() if key not in TrainSettings.model_fields}
    if own:
        common = TrainSettings.model_fields.keys() - refused_keys(None, rounds=True)
        in_use = common | own.source.takes(rounds=True)
        for key, field in own.settings.model_fields.items():
            if key not in in_use:
                fields[key] = field
            elif not (field.is_required() or _is_ours(own.settings, key)):
                raise UserError(
                    f"{flag(key)} is already a setting of the run. To read it, declare it in "
                    f"{own.settings.__name__} without a default. Or choose another name."
                )
    annotated: dict[str, Any] = {key: (field.annotation, field) for key, field in fields.items()}
    return create_model("MethodSettings", __base__=TrainConfig, **annotated)


def _is_ours(kind: type[Settings], key: str) -> bool:
    """Whether a user's settings only inherit this one from the settings of our own losses."""
    declaring = next(base for base in kind.__mro__ if key in inspect.get_annotations(base))
    return declaring.__module__.startswith("upweight.")


def _constants(method: Method | None) -> dict[str, Any]:
    """The defaults that do not depend on other settings."""
    defaults = method.defaults if method else {}
    return {key: value for key, value in defaults.items() if not callable(value)}
