"""The tools and the environment that the user named, checked and described for the model."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from upweight.data.reading.template_columns import template_inputs
from upweight.data.records import Example
from upweight.errors import UserError
from upweight.runtime.user_code import UNSAVED, process_state_kept, run_file
from upweight.settings.episodes import EpisodeSettings

REWARD, TURN_REWARD, USER_MESSAGE = "get_reward", "get_turn_reward", "get_user_message"
_NOT_TOOLS = ("reset", REWARD, TURN_REWARD, USER_MESSAGE)


@dataclass(frozen=True)
class Toolset:
    """All that an episode can call. No other name is ever looked up."""

    functions: Mapping[str, Callable[..., Any]]
    factory: Callable[[], Any] | None
    """Makes an environment."""
    methods: Mapping[str, Callable[..., Any]]
    """The environment's public methods, unbound."""
    files: Sequence[Path]
    """Those that define them, where they were given as FILE.py:NAME."""

    @classmethod
    def load(cls, settings: EpisodeSettings) -> Self:
        with process_state_kept():
            tools = [_loaded(code, "--tools") for code in settings.tools]
            factory = settings.environment and _loaded(settings.environment, "--environment")
            methods = _methods(factory) if factory else {}
        for tool in tools:
            if not (inspect.isroutine(tool) and tool.__name__.isidentifier()):
                raise UserError(f"--tools takes functions that have a name, not {tool!r}.")
        names = [*(tool.__name__ for tool in tools), *methods.keys() - _NOT_TOOLS]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two tools are called {twice}. Rename one.")
        files = [_file(c) for c in (*settings.tools, settings.environment) if isinstance(c, str)]
        return cls({tool.__name__: tool for tool in tools}, factory or None, methods, files)

    @property
    def gives_reward(self) -> bool:
        return REWARD in self.methods or TURN_REWARD in self.methods

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        return [_schema(name, tool) for name, tool in self._tools.items()]

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    def bound(self, name: str, environment: Any) -> Callable[..., Any] | None:
        if name in self.functions:
            return self.functions[name]
        return getattr(environment, name) if name in self._tools else None

    def listed_in(self, example: Example) -> Example:
        """With these tools in its columns and its answers', unless it has logged its own."""
        if not self.schemas or (
            example.completions and template_inputs(example.columns).get("tools")
        ):
            return example
        tools = {"tools": self.schemas}
        answers = [
            replace(one, columns={**one.columns, **tools}) if one.columns else one
            for one in example.completions
        ]
        return replace(example, completions=answers, columns={**example.columns, **tools})

    @property
    def _tools(self) -> dict[str, Callable[..., Any]]:
        own = {name: method for name, method in self.methods.items() if name not in _NOT_TOOLS}
        return {**self.functions, **own}


def _loaded(code: str | Callable[..., Any], flag: str) -> Callable[..., Any]:
    if not isinstance(code, str):
        return code
    file, _, name = code.rpartition(":")
    if f"{file}:" == UNSAVED:
        raise UserError(
            f"{name} was a Python object that no file defines, so it cannot be loaded. "
            f"Pass it again from Python, or put it in a file and give {flag} FILE.py:NAME."
        )
    if not (path := _file(code)).is_file():
        raise UserError(f"The file {file} does not exist. Check the path in {flag}.")
    module = run_file(path)
    if not callable(found := getattr(module, name, None)):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        raise UserError(f"{file} defines no {name!r}. It has: {', '.join(own) or 'nothing'}.")
    return found


def _file(code: str) -> Path:
    return Path(code.rpartition(":")[0]).expanduser().resolve()


@functools.cache
def _methods(factory: Callable[[], Any]) -> dict[str, Callable[..., Any]]:
    """Only a function has to be called, to see what it makes."""
    name = getattr(factory, "__name__", repr(factory))
    try:
        kind = factory if inspect.isclass(factory) else type(factory())
    except (Exception, SystemExit) as error:
        raise UserError(f"The environment {name}() raised {error!r}. Mend it.") from error
    members = inspect.getmembers(kind, inspect.isfunction)
    methods: dict[str, Any] = {key: method for key, method in members if not key.startswith("_")}
    if "reset" not in methods:
        raise UserError(f"The environment {name} needs a method reset(self, **row).")
    return methods


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    """transformers' own, where a name stands in for any description that the docstring lacks."""
    from transformers.utils import chat_template_utils as schemas

    try:
        try:
            schema = schemas.get_json_schema(tool)
        except schemas.DocstringParsingException:
            summary, described, _ = schemas.parse_google_format_docstring(
                inspect.getdoc(tool) or ""
            )
            lines = (f"    {p}: {described.get(p, p)}" for p in inspect.signature(tool).parameters)
            documented = functools.wraps(tool)(lambda: None)
            documented.__doc__ = "\n".join([summary or name, "", "Args:", *lines])
            schema = schemas.get_json_schema(documented)
    except (schemas.TypeHintParsingException, NameError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot describe the tool {name} to the model: {error}. Give each argument a type "
            "hint. If it is a method that is no tool, begin its name with an underscore."
        ) from error
    schema["function"]["name"] = name
    return schema
