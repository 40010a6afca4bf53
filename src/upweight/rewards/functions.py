"""The user's own Python functions, called as TRL calls them."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from upweight.data.images import open_picture
from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.rewards.base import Failure, Reward, checked
from upweight.rewards.texts import thinking_and_answer
from upweight.runtime.cache import Cache, digest
from upweight.runtime.user_code import UNSAVED, event_loop, run_file
from upweight.settings.rewards import RewardSpec, address
from upweight.trainer_state import TrainerState


class _StateCopy(TrainerState):
    """A copy of the state, which a function may edit freely. It records whether it was read."""

    was_read = False

    def __init__(self, state: TrainerState) -> None:
        super().__init__(**{**vars(state), "log_history": list(map(dict, state.log_history))})

    def __getattribute__(self, name: str) -> Any:
        if name != "was_read":
            self.was_read = True
        return super().__getattribute__(name)


def function_reward(spec: RewardSpec, cache: Cache, trainer_state: TrainerState) -> Reward:
    function = _load(spec.use) if isinstance(spec.use, str) else spec.use
    where = spec.use if isinstance(spec.use, str) else address(spec.use)
    unsaved = where.startswith(UNSAVED)
    if unsaved and spec.cache:
        raise UserError(
            f"{spec.name} cannot be cached, since no file would show that it has changed. "
            "Define it at the top level of a file, or drop cache=true."
        )
    code = _code_and_closure(function) if unsaved else locate(where)[0].read_bytes()
    fingerprint = digest(where, code)

    def call(answers: Sequence[Answer], state: TrainerState) -> list[Any]:
        offered = _images(function, answers) | {"trainer_state": state} | _keywords(answers)
        result = function(**_accepted(function, spec.name, offered))
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(_wait(result), event_loop().loop).result()
        return _one_each(result, spec.name, len(answers))

    def key(answer: Answer) -> str:
        context = answer.prompt, [image.digest for image in answer.images], dict(answer.columns)
        text = answer.text, answer.token_ids, split_sentences(answer.text)
        # Only where the ids do not show them, so that the keys of release 0.1 stay valid.
        flags = answer.thinking_opened, answer.truncated and answer.token_ids is None
        added = [*(flags if any(flags) else ()), *filter(None, [answer.reasoning, answer.episode])]
        return digest(fingerprint, context, answer.gold, text, *added)

    def score(answers: Sequence[Answer]) -> list[Any]:
        state = _StateCopy(trainer_state)
        if not spec.cache:
            return call(answers, state)
        keys = list(map(key, answers))
        values = cache.read(keys)
        if missing := {k: one for k, one in zip(keys, answers, strict=True) if k not in values}:
            values |= zip(missing, call(list(missing.values()), state), strict=True)
            if not state.was_read:  # Otherwise the scores hold only for this step of this run.
                results = {k: checked(values[k], answer) for k, answer in missing.items()}
                cache.write({k: one for k, one in results.items() if not isinstance(one, Failure)})
        return [values[k] for k in keys]

    return Reward(score, fingerprint=fingerprint)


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
    data: dict[str, list[Any]] = {
        "thinking": [one.thinking for one in parts],
        "final_answers": [one.answer for one in parts],
        "truncated": [answer.truncated for answer in answers],
        "gold": [list(answer.gold) for answer in answers],
        "sentences": [split_sentences(answer.text) for answer in answers],
        **{name: [answer.columns.get(name) for answer in answers] for name in names},
        "prompts": [a.episode["prompt"] if a.episode else a.prompt for a in answers],
        "completions": list(map(_completion, answers)),
        "completion_ids": [None if a.token_ids is None else list(a.token_ids) for a in answers],
    }
    # Copied row by row, so that a function which edits its arguments cannot edit the data.
    copies = {name: [copy.deepcopy(value) for value in values] for name, values in data.items()}
    if any(answer.environment is not None for answer in answers):
        copies["environments"] = [answer.environment for answer in answers]
    return {"log_metric": _ignore, "log_extra": _ignore, **copies}


def _completion(answer: Answer) -> Any:
    if answer.episode:
        return answer.episode["turns"]
    is_text = isinstance(answer.prompt, str)
    return answer.text if is_text else [{"role": "assistant", "content": answer.text}]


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


def _one_each(result: Any, name: str, count: int) -> list[Any]:
    if hasattr(result, "tolist"):
        result = result.tolist()
    elif isinstance(result, map) or inspect.isgenerator(result):
        result = list(result)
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


async def _wait(result: Awaitable[Any]) -> Any:
    return await result
