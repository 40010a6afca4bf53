"""The models that a run began with, found by their weights and not only by their names."""

from typing import TypeVar

from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.models.storage.signature import folder_signature, signature, version_with
from upweight.models.storage.source import ModelSource
from upweight.planning.plan import Plan
from upweight.planning.run_identity import model_signatures, reward_signatures
from upweight.planning.stored_runs import run_settings
from upweight.rewards.total import by_unique_name
from upweight.run import Run
from upweight.settings.model import ModelSettings

Chosen = TypeVar("Chosen", bound=ModelSettings)


def require_models(plan: Plan) -> None:
    """A wrong name is refused before the run's folder is made."""
    for settings in _language_models(as_begun(plan)).values():
        ModelSource.find(settings)


def as_begun(plan: Plan) -> TrainConfig:
    """Where one of the run's models is a run that has gone on since, name its earlier result."""
    settings, stored = plan.settings, model_signatures(plan.run)
    names = {key: _version(own, stored.get(key)) for key, own in _language_models(settings).items()}
    if _names_critic(settings):
        names["critic"] = version_with(settings.critic, stored.get("critic"), folder_signature)
    rewards = []
    for key, spec in by_unique_name(settings.reward).items():
        if name := spec.named_model:
            found = version_with(name, stored.get(f"reward {key}"), folder_signature)
            field = "model" if spec.model else "use"
            spec = spec.model_copy(update={field: getattr(spec, field).replace(name, found, 1)})
        rewards.append(spec)
    return settings.model_copy(update={**names, "reward": rewards})


def signatures(settings: TrainConfig) -> dict[str, str | None]:
    """By the setting that names each model."""
    own = {key: _signature(one) for key, one in _language_models(settings).items()}
    critic = {"critic": folder_signature(settings.critic)} if _names_critic(settings) else {}
    return own | critic | reward_signatures(settings.reward)


def _names_critic(settings: TrainConfig) -> bool:
    return settings.critic not in ("shared", "separate")


def starting_settings(settings: Chosen) -> Chosen | None:
    """If the model is a run, the settings that load the one that it started from."""
    if not (began := run_settings(settings.model)):
        return None
    start = settings.model_copy(update={k: began[k] for k in ("model", "base_model", "tokenizer")})
    was = model_signatures(Run.at(settings.model)).get("model")
    return start.model_copy(update={"model": _version(start, was)})


def require_same_start(run: str, start: ModelSettings) -> None:
    """Once `start` has been loaded, since a hub model has no files until then."""
    if (was := model_signatures(Run.at(run)).get("model")) and was != _signature(start):
        raise UserError(
            f"The weights of {start.model} have changed since {run} started from them. Restore "
            f"them, or compare with them as they are now: --reference {start.model}"
        )


def _language_models(settings: TrainConfig) -> dict[str, ModelSettings]:
    others = {"reference": settings.reference, "teacher": settings.local_teacher}
    return {"model": settings} | {k: settings.with_model(v) for k, v in others.items() if v}


def _version(settings: ModelSettings, was: str | None) -> str:
    def signature_of(name: str) -> str:
        return _signature(settings.model_copy(update={"model": name}))

    return version_with(settings.model, was, signature_of)


def _signature(settings: ModelSettings) -> str:
    source = ModelSource.find(settings)
    return signature(source.base, source.adapter)
