"""A user's Python function as a reward: loading it, and caching its scores."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.rewards.base import Failure, Reward, by_prompt, checked
from upweight.rewards.calling import Caller
from upweight.runtime.cache import Cache, digest
from upweight.runtime.user_code import UNSAVED, run_file
from upweight.runtime.user_modules import imported_files
from upweight.settings.rewards import RewardSettings, RewardSpec, address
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
    call = Caller(function, spec.name, file, settings)

    def storable(value: Any, answer: Answer) -> Any:
        return None if value is None and spec.optional else checked(value, answer)

    def score(answers: Sequence[Answer]) -> list[Any]:
        state = _StateCopy(trainer_state)
        if not spec.cache:
            return call(answers, state)
        # A prompt's scores are kept together, since each may depend on the other answers.
        groups = {
            digest(fingerprint, [_key(answers[at]) for at in group]): group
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

    reads = "environments" in call.signature.parameters
    return Reward(score, fingerprint=fingerprint, may_compare=True, reads_environments=reads)


def _key(answer: Answer) -> str:
    """Changes with all that a function is shown of the answer."""
    context = answer.prompt, [image.digest for image in answer.images], dict(answer.columns)
    text = answer.text, answer.token_ids, split_sentences(answer.text), answer.reasoning
    flags = answer.thinking_opened, answer.truncated
    return digest(context, answer.gold, text, flags, answer.episode)


def _helpers(function: Callable[..., Any], file: Path | None) -> list[Path]:
    """The user's modules that its file imports. A closure's file is found from its code."""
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
    """The fingerprint of a callable that no file names: its code and its captured values."""
    if not inspect.isfunction(function):
        return repr(function)
    code = function.__code__
    constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
    captured = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable may be assigned only later.
            captured[name] = cell.cell_contents
    return repr((code.co_code, code.co_names, constants, function.__defaults__, captured))
