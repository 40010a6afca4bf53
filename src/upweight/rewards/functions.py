"""The user's own Python functions, called as TRL calls them."""

import copy
import functools
import inspect
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from upweight.data.images import open_picture
from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.rewards.base import Failure, Reward, by_prompt, checked
from upweight.rewards.texts import thinking_and_answer
from upweight.runtime.cache import Cache, digest
from upweight.runtime.time_limit import Overdue, can_limit_time, time_limit
from upweight.runtime.user_calls import CallThread, call_all
from upweight.runtime.user_code import UNSAVED, repeat_setup, run_file
from upweight.runtime.user_modules import imported_files
from upweight.settings.rewards import REWARD_SECONDS, RewardSettings, RewardSpec, address
from upweight.trainer_state import TrainerState

_TIMEOUT_STREAK = 10
_ABOUT_SHAPE = re.compile(r"\b(str|dict|string ind(ex|ices)|list(?! index out))\b")

log = logging.getLogger(__name__)


class _StateCopy(TrainerState):
    """A copy of the state, which a function may edit freely. It records whether it was read."""

    was_read = False

    def __init__(self, state: TrainerState) -> None:
        super().__init__(**{**vars(state), "log_history": list(map(dict, state.log_history))})

    def __getattribute__(self, name: str) -> Any:
        if name != "was_read":
            self.was_read = True
        return super().__getattribute__(name)


class _Caller:
    """Makes one reward's calls, and raises what they raise.

    They stay in the main thread, as signals and database handles need, unless they have a short
    time limit or are made in the background, where no signal could break them off.
    """

    def __init__(self, name: str, settings: RewardSettings) -> None:
        self._name, self._timeout = name, settings.reward_timeout or REWARD_SECONDS
        self._is_apart = settings.rewards_run_apart
        self._thread: CallThread | None = None
        self._timeouts = 0

    def __call__(self, job: Callable[[], Any]) -> Any:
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
        problem = f"no result within {self._timeout:g} s"
        self._thread = None
        if self._timeouts >= _TIMEOUT_STREAK:
            raise UserError(
                f"The reward {self._name} gave {problem}, {self._timeouts} times in a row. "
                "Mend it, or raise --reward-timeout."
            )
        log.warning("Reward %s gave %s (--reward-timeout).", self._name, problem)
        raise TimeoutError(problem)


def function_reward(
    spec: RewardSpec, cache: Cache, trainer_state: TrainerState, settings: RewardSettings
) -> Reward:
    function = _load(spec.use) if isinstance(spec.use, str) else spec.use
    where = spec.use if isinstance(spec.use, str) else address(spec.use)
    unsaved = where.startswith(UNSAVED)
    if unsaved and spec.cache:
        raise UserError(
            f"{spec.name} cannot be cached, since no file would show that it has changed. "
            "Define it at the top level of a file, or drop cache=true."
        )
    file = None if unsaved else locate(where)[0]
    code = file.read_bytes() if file else _code_and_closure(function)
    fingerprint = digest(where, code, *(one.read_bytes() for one in _helpers(function, file)))
    caller = _Caller(spec.name, settings)

    def evaluate(keywords: dict[str, Any]) -> Any:
        if file:
            repeat_setup(file)
        return _listed(function(**keywords))

    def call(answers: Sequence[Answer], state: TrainerState) -> list[Any]:
        offered = _images(function, answers) | _keywords(answers) | {"trainer_state": state}
        try:
            result = caller(functools.partial(evaluate, _accepted(function, spec.name, offered)))
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            if _ABOUT_SHAPE.search(str(error)):
                error.add_note(_shape(answers[0]))
            raise
        return _one_each(result, spec.name, len(answers))

    def key(answer: Answer) -> str:
        context = answer.prompt, [image.digest for image in answer.images], dict(answer.columns)
        text = answer.text, answer.token_ids, split_sentences(answer.text), answer.reasoning
        flags = answer.thinking_opened, answer.truncated
        return digest(context, answer.gold, text, flags, answer.episode)

    def storable(value: Any, answer: Answer) -> Any:
        return None if value is None and spec.optional else checked(value, answer)

    def score(answers: Sequence[Answer]) -> list[Any]:
        state = _StateCopy(trainer_state)
        if not spec.cache:
            return call(answers, state)
        # A prompt's scores are kept together, since each may depend on the other answers.
        groups = {
            digest(fingerprint, [key(answers[at]) for at in group]): group
            for group in by_prompt(answers)
        }
        stored = cache.read(list(groups))
        values = {at: one for k in stored for at, one in zip(groups[k], stored[k], strict=True)}
        if missing := [at for at in range(len(answers)) if at not in values]:
            values.update(zip(missing, call([answers[at] for at in missing], state), strict=True))
            if not state.was_read:  # Otherwise the scores hold only for this step of this run.
                results = {
                    k: [storable(values[at], answers[at]) for at in groups[k]]
                    for k in groups.keys() - stored.keys()
                }
                cache.write({k: own for k, own in results.items() if Failure not in map(type, own)})
        return [values[at] for at in range(len(answers))]

    reads = "environments" in inspect.signature(function).parameters
    return Reward(score, fingerprint=fingerprint, may_compare=True, reads_environments=reads)


def _helpers(function: Callable[..., Any], file: Path | None) -> list[Path]:
    """The user's modules that its file imports. A closure has a file too, but no name in it."""
    file = file or Path(function.__code__.co_filename if inspect.isfunction(function) else "")
    return imported_files(file) if file.is_file() else []


def locate(use: str) -> tuple[Path, str]:
    """The file and the name in FILE.py:FUNCTION."""
    file, _, name = use.rpartition(":")
    if f"{file}:" == UNSAVED:
        raise UserError(
            f"The reward {name} was a Python object that no file defines, so it cannot be loaded. "
            "Pass it again from Python, or put it in a file and give --reward FILE.py:FUNCTION."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"The reward file {file} does not exist. Check the path in --reward.")
    return path, name


def _load(use: str) -> Callable[..., Any]:
    path, name = locate(use)
    module = run_file(path)
    function = getattr(module, name, None)
    if not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{path} has no function {name!r}. It has: {', '.join(found) or 'none'}.")
    return function


def _code_and_closure(function: Callable[..., Any]) -> str:
    """What tells a callable that has no file from another: its code and its captured values."""
    if not inspect.isfunction(function):
        return repr(function)
    code = function.__code__
    constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
    captured = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable may be assigned only later.
            captured[name] = cell.cell_contents
    return repr((code.co_code, code.co_names, constants, function.__defaults__, captured))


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
        # A column must not pass for what the model wrote.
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
    return {**copies, "log_metric": _ignore, "log_extra": _ignore}


def _completion(answer: Answer) -> Any:
    if answer.episode:
        return answer.episode["turns"]
    is_text = isinstance(answer.prompt, str)
    return answer.text if is_text else [{"role": "assistant", "content": answer.text}]


def _shape(answer: Answer) -> str:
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


def _images(function: Callable[..., Any], answers: Sequence[Answer]) -> dict[str, Any]:
    """TRL's `images` and `image`, which are decoded only for a function that may read them."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not (
        parameters.keys() & {"images", "image"} or (takes_any and any(a.images for a in answers))
    ):
        return {}
    opened = functools.cache(open_picture)
    images = [[image.copy() for image in map(opened, a.images) if image] for a in answers]
    return {"images": images, "image": [next(iter(row), None) for row in images]}


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for TRL's logging callbacks."""


def _accepted(function: Callable[..., Any], name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords that the function takes. A mismatch is a mistake, not a failed answer."""
    signature = inspect.signature(function)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        keywords = {key: value for key, value in given.items() if key in signature.parameters}
    else:
        keywords = given
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise UserError(
            f"Cannot call the reward {name}: {error}. It can take {', '.join(given)}, "
            f"as in def {name}(prompts, completions, **kwargs)."
        ) from None
    return keywords


def _listed(result: Any) -> Any:
    """A generator's code runs only as it is read."""
    return list(result) if isinstance(result, map) or inspect.isgenerator(result) else result


def _one_each(result: Any, name: str, count: int) -> list[Any]:
    result = result.tolist() if hasattr(result, "tolist") else _listed(result)
    if not isinstance(result, list | tuple):
        returned = f"{result!r:.80}"
    elif len(result) != count:
        returned = f"{len(result)} scores"
    else:
        return list(result)
    raise UserError(
        f"The reward {name} returned {returned} for {count} completions. "
        "Return a list with one number, or None, per completion."
    )
