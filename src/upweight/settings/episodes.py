"""Tools, an environment, and the limits of an episode."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PositiveInt,
    field_validator,
)

from upweight.errors import UserError
from upweight.runtime.keys import holds_key
from upweight.runtime.text import read_text
from upweight.runtime.user_code import UNSAVED
from upweight.settings.base import Rules, Settings, Several, anchored, flag
from upweight.settings.rewards import address

MCP, MCP_KEY_VARIABLE = "mcp:", "UPWEIGHT_MCP_KEY"


def _named(code: Any) -> Any:
    if isinstance(code, str) and not re.fullmatch(rf".+\.py:\w+|{UNSAVED}.*", code):
        raise ValueError(f"write FILE.py:NAME, not {code!r}.")
    return code


def _saved(code: Any) -> str:
    return anchored(code) if isinstance(code, str) else address(code)


Code = Annotated[str | Callable[..., Any], AfterValidator(_named), PlainSerializer(_saved)]
"""FILE.py:NAME, or in Python the object itself."""


def _tool(code: Any) -> Any:
    if not is_server(code):
        return _named(code)
    place = code.removeprefix(MCP).strip()
    if place.startswith(("http://", "https://")):
        parts = urlsplit(place)
        if "@" in parts.netloc or parts.query or holds_key(parts.path):
            raise ValueError(
                "a server's URL is saved and logged, so it may hold no password, key or query. "
                f"Put the key in the environment variable {MCP_KEY_VARIABLE}."
            )
    elif not shlex.split(place):
        raise ValueError(f"write {MCP}COMMAND or {MCP}URL.")
    return MCP + place


def _saved_tool(code: Any) -> str:
    """A command's files are named so that they are found from any folder."""
    if not is_server(code):
        return _saved(code)
    words = shlex.split(code.removeprefix(MCP))
    return MCP + shlex.join(str(Path(w).absolute()) if os.path.isfile(w) else w for w in words)  # noqa: PTH113 (a word may be too long for a path)


def is_server(code: Any) -> bool:
    return isinstance(code, str) and code.startswith(MCP)


Tool = Annotated[str | Callable[..., Any], AfterValidator(_tool), PlainSerializer(_saved_tool)]


class EpisodeSettings(Settings):
    """With tools or an environment, an answer is an episode of several turns."""

    tools: Several[Tool] = []
    """What the model may call: typed Python functions, sync or async, each as FILE.py:FUNCTION,
    or all the tools of an MCP server, as mcp:COMMAND or mcp:URL."""
    environment: Code | None = None
    """FILE.py:CLASS, with reset, a public method for each tool, and perhaps get_reward."""
    max_turns: PositiveInt = 8
    """The most turns that the model has in an episode. One that a limit ends before the model has
    read a result counts as cut off."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens after an episode's prompt, results included. Default: four times
    --max-completion-tokens, which limits each turn, and at least 1024."""
    max_tool_result_tokens: PositiveInt | None = None
    """Longer results and observations lose their middle, and are counted. Default: only those
    that would leave the model no room for its next turn."""
    tool_timeout: Annotated[float, Field(gt=0, le=10**6)] = 60.0
    """The seconds that one call of a tool, or of an environment's method, may take. Time spent
    waiting behind other calls is not counted."""
    tool_threads: bool = True
    """Give each episode a thread. Without, sync tools run in the main thread, with no timeout."""
    response_template: JsonValue = None
    """A JSON file with a transformers response template, by which calls are parsed. Default: the
    tokenizer's, or else one that is inferred from the chat template."""

    _knows_environment: bool = False

    def with_environment_known(self, changes: Mapping[str, Any]) -> Self:
        known = self.model_copy(update=changes)
        known._knows_environment = True
        return known

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    def episode_limit(self, turn_limit: int) -> int:
        return self.max_episode_tokens or max(4 * turn_limit, 1024)

    def episode_rules(self, beams: int) -> Rules:
        unused: Rules = [
            (
                not self.has_episodes and getattr(self, key) != field.default,
                f"{flag(key)} is for episodes. Give --tools or --environment, or leave it out.",
            )
            for key, field in EpisodeSettings.model_fields.items()
        ]
        searched = self.has_episodes and beams > 1
        return [*unused, (searched, "Episodes are not searched with beams. Use --beams 1.")]

    @field_validator("response_template", mode="before")
    @classmethod
    def _as_mapping(cls, given: Any) -> Any:
        """A file is read now, so that the run no longer depends on it."""
        try:
            is_file = isinstance(given, str | Path)
            found = json.loads(read_text(Path(given).expanduser())) if is_file else given
        except (UserError, ValueError) as error:
            raise ValueError(f"give a JSON file. {error}") from None
        if found is not None and not isinstance(found, dict):
            raise ValueError("a response template is a JSON object.")
        return found
