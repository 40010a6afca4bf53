"""The other side of the episodes: their environments, and the tools' replies to the model."""

import copy
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from upweight.errors import UserError
from upweight.rewards.base import finite
from upweight.runtime.interrupts import sigterm_as_interrupt
from upweight.runtime.keys import redacted
from upweight.runtime.outages import is_outage
from upweight.runtime.terminal import counted
from upweight.runtime.user_calls import CallResult, CallThread, call_all
from upweight.runtime.user_code import process_state_kept, repeat_setup
from upweight.sampling.episodes.shortening import clipped
from upweight.sampling.episodes.toolset import (
    REWARD,
    TURN_REWARD,
    USER_MESSAGE,
    Toolset,
    warn_if_unclosed,
)
from upweight.settings.episodes import EpisodeSettings

_NEEDS_MAIN_THREAD = ("main thread", "same thread")
# A model's arguments can make a sound tool hang or exit. So a tool counts as broken only after
# this many such calls in a row, spread over this many batches.
_LOST_CALLS, _LOST_BATCHES = 20, 3

log = logging.getLogger(__name__)
_closers: ContextVar[ExitStack | None] = ContextVar("closers", default=None)


@contextmanager
def closing_environments() -> Iterator[None]:
    """Around a command's work. However that ends, every environment made for it is closed."""
    with ExitStack() as closers:
        closers.callback(_closers.reset, _closers.set(closers))
        yield


def at_end(close: Callable[[], None]) -> None:
    """Call `close` on leaving `closing_environments`, also when SIGTERM ends the process."""
    if closers := _closers.get():
        closers.enter_context(sigterm_as_interrupt())
        closers.callback(close)


class Action(NamedTuple):
    """What the model did in a turn."""

    calls: Sequence[Mapping[str, Any]]
    """Each with a name and arguments."""
    answer: str | None = None
    """What it told the user, if the user may reply."""


class ToolResult(NamedTuple):
    """What the model is told of a call."""

    text: str
    failure: str = ""


@dataclass
class Feedback:
    """What an environment and the tools gave an episode at its start, after a turn, or at last."""

    results: list[ToolResult] = field(default_factory=list)
    text: str | None = None
    """The observation, or the user's next message."""
    reward: float | None = None
    error: str = ""
    """How the environment itself failed, which ends the episode without a score."""
    caused_error: bool = False
    """Whether the model's actions led to that, rather than an outage or a failed start."""


@dataclass
class _Session:
    """An environment with its thread. It is made once, and reset for each episode."""

    thread: CallThread | None
    environment: Any = None
    is_sound: bool = True

    def job(self, function: Callable[[], Any]) -> tuple[CallThread | None, Callable[[], Any]]:
        if self.thread and self.thread.is_lost:
            self.thread = CallThread()
        return self.thread, function

    def open(self, factory: Callable[[], Any]) -> None:
        self.environment = factory()

    def close(self) -> Any:
        environment, self.environment = self.environment, None
        return environment.close()


class Sessions:
    """Makes each step for many episodes at once. An episode is known by its name."""

    def __init__(self, toolset: Toolset, settings: EpisodeSettings, most_tokens: int) -> None:
        """A result that is certain to exceed `most_tokens` is clipped as soon as it returns."""
        self._most_tokens = most_tokens
        self._toolset, self._timeout = toolset, settings.tool_timeout
        self._threaded = settings.tool_threads
        self._open: dict[str, _Session] = {}
        self._idle: list[_Session] = []
        self._discarded: list[_Session] = []
        self._failures: Counter[str] = Counter()
        self._batch = 0
        self._lost: dict[str, Counter[int]] = {}
        """For each tool, the calls in a row that hung or exited, by their batch of episodes."""

    def start(self, rows: Mapping[str, Mapping[str, Any]]) -> dict[str, Feedback]:
        self._batch += 1
        self.release(list(rows))
        self._close_discarded()
        for name in rows:
            self._open[name] = self._idle.pop() if self._idle else self._session()
        feedback = {name: Feedback() for name in rows}
        if not (factory := self._toolset.factory):
            return feedback
        sessions = {name: self._open[name] for name in rows}
        new = {
            n: partial(one.open, factory) for n, one in sessions.items() if one.environment is None
        }
        self._require(new, "__init__", feedback)
        arguments = {
            name: _accepted(one.environment.reset, rows[name])
            for name, one in sessions.items()
            if not feedback[name].error
        }
        for name, text in self._ask("reset", arguments, feedback, self._optional_text).items():
            feedback[name].text = text
        if all(one.error for one in feedback.values()) and len(rows) > 1:
            error = next(iter(feedback.values())).error
            raise UserError(f"No episode could start: {error}. Mend the environment or the data.")
        return feedback

    def step(self, actions: Mapping[str, Action]) -> dict[str, Feedback]:
        """An episode's calls are made in order, since one may depend on another."""
        feedback = {name: Feedback() for name in actions}
        for place in range(max(len(action.calls) for action in actions.values())):
            calls = {n: one.calls[place] for n, one in actions.items() if place < len(one.calls)}
            for name, result in self._use_tools(calls).items():
                feedback[name].results.append(result)
        answers = {n: [one.answer] for n, one in actions.items() if one.answer is not None}
        for name, text in self._ask(USER_MESSAGE, answers, feedback, self._optional_text).items():
            feedback[name].text = text
        asked: dict[str, Any] = {name: [] for name in actions}
        for name, reward in self._ask(TURN_REWARD, asked, feedback, _turn_reward).items():
            feedback[name].reward = reward
        return feedback

    def finish(self, names: Sequence[str]) -> dict[str, Feedback]:
        feedback = {name: Feedback() for name in names}
        for name, reward in self._ask(REWARD, {n: [] for n in names}, feedback, _reward).items():
            feedback[name].reward = reward
        return feedback

    def environment(self, name: str) -> Any:
        """As its episode left it, until that is released."""
        return self._open[name].environment if name in self._open else None

    def release(self, names: Sequence[str]) -> None:
        for session in (self._open.pop(name) for name in names if name in self._open):
            (self._idle if session.is_sound else self._discarded).append(session)

    def close(self) -> None:
        self._discarded += [*self._open.values(), *self._idle]
        self._open, self._idle = {}, []
        self._close_discarded()

    def _close_discarded(self) -> None:
        """The list is cleared last, so that after a Ctrl-C the rest are still closed."""
        made = [one for one in self._discarded if one.environment is not None]
        if made and self._toolset.has_close:
            warn_if_unclosed(self._run([one.job(one.close) for one in made]))
        self._discarded.clear()

    def _use_tools(self, calls: Mapping[str, Mapping[str, Any]]) -> dict[str, ToolResult]:
        results, jobs = {}, {}
        for name, call in calls.items():
            if tool := self._toolset.bound(call["name"], self._open[name].environment):
                jobs[name] = partial(tool, **copy.deepcopy(call["arguments"]))
            else:
                known = ", ".join(self._toolset.names)
                text = f"Error: there is no tool {call['name']}. The tools are {known}."
                results[name] = ToolResult(text, "unknown_tool")
        for name, result in self._call(jobs, self._text).items():
            results[name] = ToolResult(result.value)
            if result.error:
                failure = "timeout" if result.timed_out else "exception"
                results[name] = ToolResult(f"Error: {result.error}", failure)
                self._warn(f"The tool {calls[name]['name']}", result.error)
            self._require_responsive(calls[name]["name"], result)
        return results

    def _require_responsive(self, tool: str, result: CallResult) -> None:
        if not (result.timed_out or isinstance(result.raised, SystemExit)):
            self._lost.pop(tool, None)
            return
        lost = self._lost.setdefault(tool, Counter())
        lost[self._batch] += 1
        if lost.total() >= _LOST_CALLS and len(lost) >= _LOST_BATCHES:
            raise UserError(
                f"The tool {tool} hung or exited on its last {counted(lost.total(), 'call')} "
                f"({result.error}). Mend it{', or raise --tool-timeout' * result.timed_out}."
            )

    def _ask(
        self,
        method: str,
        arguments: Mapping[str, Any],
        feedback: Mapping[str, Feedback],
        read: Callable[[Any], Any],
    ) -> dict[str, Any]:
        """Calls `method` on each environment that has it, with a list or a dict of arguments."""
        jobs = {}
        for name, given in arguments.items():
            if method in self._toolset.methods and not feedback[name].error:
                bound = getattr(self._open[name].environment, method)
                by_name = isinstance(given, dict)
                jobs[name] = partial(bound, **given) if by_name else partial(bound, *given)
        return self._require(jobs, method, feedback, read)

    def _require(
        self,
        jobs: Mapping[str, Callable[[], Any]],
        method: str,
        feedback: Mapping[str, Feedback],
        read: Callable[[Any], Any] = lambda value: value,
    ) -> dict[str, Any]:
        """The values of the jobs that succeed. Each of the others fails its episode."""
        results = self._call(jobs, read)
        for name, result in results.items():
            if result.error:
                feedback[name].error = f"the environment's {method} failed ({result.error})"
                has_acted = method not in ("__init__", "reset")
                is_down = result.raised is not None and is_outage(result.raised)
                feedback[name].caused_error = has_acted and not is_down
                self._open[name].is_sound = False
                self._warn(f"The environment's {method}", result.error)
        return {name: result.value for name, result in results.items() if not result.error}

    def _call(
        self, jobs: Mapping[str, Callable[[], Any]], read: Callable[[Any], Any]
    ) -> dict[str, CallResult]:
        placed = [self._open[name].job(job) for name, job in jobs.items()]
        results = dict(zip(jobs, self._run(placed, read), strict=True))
        for name, result in results.items():
            if result.timed_out:  # The call may go on, so its environment is not used again.
                self._open[name].is_sound = False
            results[name] = result._replace(error=redacted(self._text(result.error)))
        return results

    def _run(
        self,
        jobs: Sequence[tuple[CallThread | None, Callable[[], Any]]],
        read: Callable[[Any], Any] = lambda value: value,
    ) -> list[CallResult]:
        with process_state_kept():
            for file in self._toolset.files:
                repeat_setup(file)
            return call_all(jobs, self._timeout, read)

    def _session(self) -> _Session:
        return _Session(CallThread() if self._threaded else None)

    def _text(self, value: Any) -> str:
        return clipped(_as_text(value), self._most_tokens)

    def _optional_text(self, value: Any) -> str | None:
        return None if value is None else self._text(value)

    def _warn(self, what: str, error: str) -> None:
        """Warns at the 1st, 10th, 100th... failure, since a model's mistakes cause many."""
        self._failures[what] += 1
        if str(count := self._failures[what]).rstrip("0") == "1":
            needs_main = any(words in error for words in _NEEDS_MAIN_THREAD)
            hint = " Try --no-tool-threads." * needs_main
            log.warning("%s failed (%.200s). Failures so far: %d.%s", what, error, count, hint)


def _accepted(reset: Callable[..., Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the columns that `reset` takes."""
    parameters = inspect.signature(reset).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    unbound = inspect.signature(getattr(reset, "__func__", reset)).parameters
    receiver = unbound.keys() - parameters.keys()  # A column may be called self or cls.
    names = row.keys() - receiver if takes_any else parameters.keys()
    return copy.deepcopy({name: value for name, value in row.items() if name in names})


def _as_text(value: Any) -> str:
    """As in TRL, a list of content blocks stands for their texts."""
    is_blocks = isinstance(value, list) and all(isinstance(block, dict) for block in value)
    kinds = {block.get("type") for block in value} if is_blocks else set()
    if "image" in kinds:
        raise ValueError("it returned an image, and only a prompt can hold one")
    return "".join(block["text"] for block in value) if kinds == {"text"} else str(value)


def _reward(value: Any) -> float:
    if (number := finite(value)) is None:
        raise ValueError(f"it returned {value!r:.80}, and no number")
    return number


def _turn_reward(value: Any) -> float:
    return 0.0 if value is None else _reward(value)
