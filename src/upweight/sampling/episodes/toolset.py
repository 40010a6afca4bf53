"""The tools and the environment that the user named, checked and described for the model."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from upweight.data.records import Example
from upweight.data.template_columns import template_inputs
from upweight.errors import UserError
from upweight.runtime.keys import redacted
from upweight.runtime.user_calls import CallResult, call_all
from upweight.runtime.user_code import UNSAVED, process_state_kept, run_file
from upweight.sampling.episodes.mcp_tools import mcp_tools
from upweight.settings.episodes import EpisodeSettings, is_server

REWARD, TURN_REWARD, USER_MESSAGE = "get_reward", "get_turn_reward", "get_user_message"
_HOOKS = ("reset", REWARD, TURN_REWARD, USER_MESSAGE)

log = logging.getLogger(__name__)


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
            tools = [tool for code in settings.tools for tool in _tools_of(code)]
            factory = settings.environment and _loaded(settings.environment, "--environment")
            methods = _methods(factory) if factory else {}
        names = [*(name for name, _ in tools), *_tools_among(methods)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two tools are called {twice}. Rename one.")
        codes = (*settings.tools, settings.environment)
        files = [_file(code) for code in codes if isinstance(code, str) and not is_server(code)]
        return cls(dict(tools), factory or None, methods, files)

    @property
    def gives_reward(self) -> bool:
        return REWARD in self.methods or TURN_REWARD in self.methods

    @property
    def has_close(self) -> bool:
        return _has_close(self.methods)

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        return [
            getattr(tool, "schema", None) or _schema(name, tool)
            for name, tool in self._tools.items()
        ]

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    def bound(self, name: str, environment: Any) -> Callable[..., Any] | None:
        if name not in self._tools:
            return None
        tool = self.functions[name] if name in self.functions else getattr(environment, name)
        if not (fixed := _fixed(tool)):
            return tool
        # Given twice, a keyword raises. Otherwise the model could replace a partial's own.
        return functools.wraps(tool)(lambda **given: tool(**given, **fixed))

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

    @functools.cached_property
    def _tools(self) -> dict[str, Callable[..., Any]]:
        return {**self.functions, **_tools_among(self.methods)}


def warn_if_unclosed(results: Sequence[CallResult]) -> None:
    """A failure to clean up must not cost the work that is done, or hide an earlier error."""
    if errors := [redacted(result.error) for result in results if result.error]:
        log.warning(
            "The environment's close failed (%.200s). Failures: %d.", errors[0], len(errors)
        )


def _has_close(methods: Mapping[str, Callable[..., Any]]) -> bool:
    """One that takes arguments, such as a door's name, is a tool like any other."""
    return "close" in methods and all(
        one.name == "self" or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        for one in _parameters(methods["close"])
    )


def _tools_among(methods: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    others = (*_HOOKS, "close") if _has_close(methods) else _HOOKS
    return {name: method for name, method in methods.items() if name not in others}


def _tools_of(code: Any) -> list[tuple[str, Callable[..., Any]]]:
    return (
        [(tool.__name__, tool) for tool in mcp_tools(code)] if is_server(code) else [_named(code)]
    )


def _named(code: str | Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
    """A partial has no name of its own, so it takes its name in the file, or its function's."""
    tool = _loaded(code, "--tools")
    in_file = code.rpartition(":")[2] if isinstance(code, str) else ""
    function = _innermost(tool)
    name = getattr(tool, "__name__", in_file) or getattr(function, "__name__", "")
    if not (inspect.isroutine(function) and name.isidentifier()):
        raise UserError(f"--tools takes functions that have a name, not {tool!r}.")
    return name, tool


def _innermost(tool: Any) -> Any:
    """The function behind any caches, decorators, partials and bindings."""
    tool = inspect.unwrap(tool)
    inner = tool.func if isinstance(tool, functools.partial) else getattr(tool, "__func__", None)
    return _innermost(inner) if inner else tool


def _fixed(tool: Any) -> Mapping[str, Any]:
    """The keywords that a partial gives, which the model neither sees nor sets."""
    return tool.keywords if isinstance(tool, functools.partial) else {}


def _parameters(tool: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(tool).parameters.values() if p.name not in _fixed(tool)]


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
        made = None if inspect.isclass(factory) else factory()
    except (Exception, SystemExit) as error:
        raise UserError(f"The environment {name}() raised {error!r}. Mend it.") from error
    kind: Any = factory if inspect.isclass(factory) else type(made)
    members = {key: _member(kind, key) for key in dir(kind) if not key.startswith("_")}
    methods = {
        key: member
        for key, member in members.items()
        if callable(member) and inspect.isfunction(_innermost(member))
    }
    if made is not None and _has_close(methods):
        warn_if_unclosed(call_all([(None, made.close)], None))
    if "reset" not in methods:
        raise UserError(f"The environment {name} needs a method reset(self, **row).")
    return methods


def _member(kind: type, name: str) -> Any:
    """On its class, a partialmethod hides its function, so it is rebuilt as a partial."""
    member = inspect.getattr_static(kind, name, None)
    if isinstance(member, functools.partialmethod) and inspect.isfunction(member.func):
        return functools.partial(member.func, None, *member.args, **member.keywords)
    return getattr(kind, name, None)


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    """transformers' own, where a name stands in for any description that the docstring lacks."""
    from transformers.utils import chat_template_utils as schemas

    function = _innermost(tool)
    try:
        # transformers reads only plain functions, so it is given one that looks like the tool.
        plain: Any = functools.wraps(function)(lambda: None)
        plain.__name__, plain.__signature__ = name, inspect.Signature(_parameters(tool))
        plain.__doc__ = inspect.getdoc(tool if hasattr(tool, "__name__") else function)
        try:
            return schemas.get_json_schema(plain)
        except schemas.DocstringParsingException:
            summary, described, _ = schemas.parse_google_format_docstring(plain.__doc__ or "")
            lines = (f"    {p.name}: {described.get(p.name, p.name)}" for p in _parameters(tool))
            plain.__doc__ = "\n".join([summary or name, "", "Args:", *lines])
            return schemas.get_json_schema(plain)
    except (schemas.TypeHintParsingException, NameError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot describe the tool {name} to the model: {error}. Give each argument a type "
            "hint. If it is a method that is no tool, begin its name with an underscore."
        ) from error
