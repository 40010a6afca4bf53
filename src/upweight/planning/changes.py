"""Whether work may go on: it must have the settings, data and models that it began with."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from upweight.errors import UserError
from upweight.settings.base import flag
from upweight.settings.judges import JudgeSettings
from upweight.settings.prompts import TemplateSettings
from upweight.settings.serving import GeneratorSettings

# These may differ, since none changes what is computed.
_FREE = {
    *("out", "cache_dir", "device", "micro_batch_tokens", "activation_checkpointing"),
    *("parallel", "save_every", "keep_models", "trackers", "max_reward_failures"),
    *("reward_timeout", "tool_timeout", "tool_threads", "keep_rollouts"),
    *GeneratorSettings.model_fields,
    *(JudgeSettings.model_fields.keys() - {"judge_model", *TemplateSettings.model_fields}),
}


class Contents(TypedDict):
    """What is kept of some data, to notice a change."""

    size: str
    """In words, for the user."""
    digest: str


def require_same_settings(place: Path, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = (
        f"{flag(key)} was {was[key]!r}, and is now {now[key]!r}"
        for key in _changed(was, now)
        if key not in _FREE
    )
    _refuse(place, " with other settings: {}", changes)


def require_same_data(
    place: Path, was: Mapping[str, Contents], now: Mapping[str, Contents]
) -> None:
    """Both are by the setting that names the data."""
    nothing = Contents(size="no rows", digest="")
    was, now = ({**dict.fromkeys([*was, *now], nothing), **side} for side in (was, now))

    def change(key: str) -> str:
        before, after = was[key]["size"], now[key]["size"]
        if before == after:
            return f"{flag(key)} still has {after}, but their order or contents differ"
        return f"{flag(key)} had {before}, and now has {after}"

    _refuse(place, ": the data has changed since it began ({})", map(change, _changed(was, now)))


def require_same_models(place: Path, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both hold signatures, by the setting that names each model."""
    names = (f"--{key}" for key in _changed(was, now))
    _refuse(place, ": the weights of {} have changed since it began", names)


def _changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key, value in now.items() if was.get(key, value) != value]


def _refuse(place: Path, problem: str, changes: Iterable[str]) -> None:
    if listed := "; ".join(changes):
        raise UserError(
            f"Cannot resume {place}{problem.format(listed)}. Undo that, or choose another --out."
        )
