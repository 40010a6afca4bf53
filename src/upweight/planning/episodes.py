"""What commands do about tools and an environment before a model loads."""

import logging
from collections.abc import Sequence
from typing import Any, TypeVar

from upweight.data.records import Example
from upweight.data.template_columns import template_inputs
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.runtime.files import expanded
from upweight.sampling.episodes.toolset import Toolset
from upweight.settings.base import Settings
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.rewards import RewardSettings, RewardSpec

Chosen = TypeVar("Chosen", bound=EpisodeSettings)

log = logging.getLogger(__name__)


def for_episodes(settings: Chosen) -> Chosen:
    """As chats, with the environment's reward, and with paths that no tool can displace."""
    runs_apart = isinstance(settings, TrainConfig) and (
        settings.max_staleness or settings.rewards_run_apart
    )
    if not settings.has_episodes:  # A reward that runs beside the updates could displace them too.
        return settings.model_copy(update=absolute_outputs(settings)) if runs_apart else settings
    changes = absolute_outputs(settings) | {"chat": True}
    gives_reward = Toolset.load(settings).gives_reward
    if isinstance(settings, RewardSettings) and gives_reward:
        listed = any(spec.kind == "environment" for spec in settings.reward)
        own = [] if listed else [RewardSpec.model_validate("environment")]
        changes["reward"] = [*own, *settings.reward]
    settings = settings.with_environment_known(changes)
    if isinstance(settings, TrainConfig):
        try:
            settings.require_valid()
        except UserError as error:
            raise UserError(
                f"{error}{' The environment has no get_reward.' * (not gives_reward)}"
            ) from None
    return settings


def absolute_outputs(settings: Settings) -> dict[str, Any]:
    """For a command that writes while users' code runs, which may change the working folder."""
    places = {key: getattr(settings, key, None) for key in ("out", "cache_dir")}
    return {key: str(expanded(place).absolute()) for key, place in places.items() if place}


def with_tools(examples: Sequence[Example], settings: EpisodeSettings) -> Sequence[Example]:
    """With the list of tools that the model will see, so that lengths are measured with it."""
    if not settings.has_episodes:
        return examples
    toolset = Toolset.load(settings)
    listed = (template_inputs(example.columns).get("tools") for example in examples)
    named = {
        tool.get("function", tool).get("name")
        for tools in listed
        if isinstance(tools, list)
        for tool in tools
        if isinstance(tool, dict)
    }
    if absent := sorted(map(str, named - {*toolset.names})):
        log.warning(
            "The data lists tools that neither --tools nor --environment gives, so episodes run "
            "without them: %s.",
            ", ".join(absent),
        )
    return list(map(toolset.listed_in, examples))
