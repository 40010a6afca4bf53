"""Calling a user's reward function: with TRL's keywords, and within a time limit."""

import copy
import functools
import inspect
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from upweight.data.images import open_picture
from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.rewards.texts import thinking_and_answer
from upweight.runtime.terminal import counted
from upweight.runtime.time_limit import Overdue, can_limit_time, time_limit
from upweight.runtime.user_calls import CallThread, call_all
from upweight.runtime.user_code import repeat_setup
from upweight.settings.rewards import REWARD_SECONDS, RewardSettings
from upweight.trainer_state import TrainerState

_MOST_TIMEOUTS_IN_A_ROW = 10
_ABOUT_SHAPE = re.compile(r"\b(str|dict|string ind(ex|ices)|list(?! index out))\b")

log = logging.getLogger(__name__)


class Caller:
    """Gives a function the keywords that it takes, and returns one value for each answer."""

    def __init__(
        self, function: Callable[..., Any], name: str, file: Path | None, settings: RewardSettings
    ) -> None:
        self._function, self._name, self._file = function, name, file
        self.signature = inspect.signature(function)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())
        self._timeout = settings.reward_timeout or REWARD_SECONDS
        self._is_apart = settings.rewards_run_apart
        self._thread: CallThread | None = None
        self._timeouts = 0

    def __call__(self, answers: Sequence[Answer], state: TrainerState) -> list[Any]:
        offered = self._images(answers) | _keywords(answers) | {"trainer_state": state}
        try:
            result = self._in_time(functools.partial(self._run, self._taken(offered)))
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            if _ABOUT_SHAPE.search(str(error)):
                error.add_note(_shape_hint(answers[0]))
            raise
        result = result.tolist() if hasattr(result, "tolist") else _listed(result)
        if (is_list := isinstance(result, list | tuple)) and len(result) == len(answers):
            return list(result)
        returned = counted(len(result), "score") if is_list else f"{result!r:.80}"
        raise UserError(
            f"The reward {self._name} returned {returned} for "
            f"{counted(len(answers), 'completion')}. "
            "Return a list with one number, or None, per completion."
        )

    def _run(self, keywords: dict[str, Any]) -> Any:
        if self._file:
            repeat_setup(self._file)
        return _listed(self._function(**keywords))

    def _in_time(self, job: Callable[[], Any]) -> Any:
        """Signals and database handles need the main thread, so a call stays there if it can."""
        if self._is_apart or not can_limit_time():
            self._thread = self._thread or CallThread()
            [result] = call_all([(self._thread, job)], self._timeout)
        else:
            [result] = call_all([(None, time_limit(self._timeout)(job))], self._timeout)
        if not (result.timed_out or isinstance(result.raised, Overdue)):
            self._timeouts = 0
            if result.raised is not None:
                raise result.raised
            return result.value
        self._timeouts += 1
        self._thread, problem = None, f"no result within {self._timeout:g} s"
        if self._timeouts >= _MOST_TIMEOUTS_IN_A_ROW:
            raise UserError(
                f"The reward {self._name} gave {problem}, {counted(self._timeouts, 'time')} in a "
                "row. Mend it, or raise --reward-timeout."
            )
        log.warning("Reward %s gave %s (--reward-timeout).", self._name, problem)
        raise TimeoutError(problem)

    def _images(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """TRL's `images` and `image`, which are decoded only for a function that may read them."""
        names_them = self.signature.parameters.keys() & {"images", "image"}
        if not (names_them or (self._takes_any and any(one.images for one in answers))):
            return {}
        opened = functools.cache(open_picture)
        images = [[image.copy() for image in map(opened, a.images) if image] for a in answers]
        return {"images": images, "image": [next(iter(row), None) for row in images]}

    def _taken(self, offered: dict[str, Any]) -> dict[str, Any]:
        """A parameter that no keyword fills is the user's mistake, and not a failed answer."""
        named = self.signature.parameters
        keywords = {key: value for key, value in offered.items() if self._takes_any or key in named}
        try:
            self.signature.bind(**keywords)
        except TypeError as error:
            raise UserError(
                f"Cannot call the reward {self._name}: {error}. It can take {', '.join(offered)}, "
                f"as in def {self._name}(prompts, completions, **kwargs)."
            ) from None
        return keywords


def _keywords(answers: Sequence[Answer]) -> dict[str, Any]:
    names = dict.fromkeys(name for answer in answers for name in answer.columns)
    parts = list(map(thinking_and_answer, answers))
    columns = {name: [answer.columns.get(name) for answer in answers] for name in names}
    written: dict[str, list[Any]] = {
        "thinking": [one.thinking for one in parts],
        "final_answers": [one.answer for one in parts],
        "truncated": [answer.truncated for answer in answers],
        "sentences": [split_sentences(answer.text) for answer in answers],
    }
    data: dict[str, list[Any]] = {
        "gold": [list(answer.gold) for answer in answers],
        # A column that has one of those names is renamed, so that both reach the function.
        **{f"data_{name}" if name in written else name: columns[name] for name in columns},
        **written,
        "prompts": [a.episode["prompt"] if a.episode else a.prompt for a in answers],
        "completions": list(map(_completion, answers)),
        "completion_ids": [None if a.token_ids is None else list(a.token_ids) for a in answers],
    }
    # Copied row by row, so that a function which edits its arguments cannot edit the data.
    copies = {name: [copy.deepcopy(value) for value in values] for name, values in data.items()}
    if any(answer.environment is not None for answer in answers):
        copies["environments"] = [answer.environment for answer in answers]
    # TRL's logging callbacks, which do nothing here.
    return copies | dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)


def _completion(answer: Answer) -> Any:
    if answer.episode:
        return answer.episode["turns"]
    is_text = isinstance(answer.prompt, str)
    return answer.text if is_text else [{"role": "assistant", "content": answer.text}]


def _shape_hint(answer: Answer) -> str:
    if isinstance(answer.prompt, str) and not answer.episode:
        return (
            "It was given each of `completions` as a string, since the prompts are plain text. "
            'Use it as it is, without [0]["content"]'
        )
    turns = "an episode's turns" if answer.episode else "since the prompts are chats"
    return (
        f"It was given each of `completions` as a list of messages, {turns}: "
        '[{"role": "assistant", "content": TEXT}]. Read completion[-1]["content"], or take the '
        "keyword `final_answers`, which always holds strings"
    )


def _listed(result: Any) -> Any:
    """A generator's code runs only as it is read."""
    return list(result) if isinstance(result, map) or inspect.isgenerator(result) else result
