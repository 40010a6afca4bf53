"""Writes settings.md from the flags that `--help` shows. Run it with `make docs`."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from upweight.cli import commands
from upweight.cli.app import app
from upweight.cli.flags import flags_from, help_text, method_notes
from upweight.methods.config import config_class
from upweight.methods.registry import refused_keys, registered
from upweight.settings.base import flag
from upweight.settings.rewards import RewardSpec
from upweight.settings.trl import COUNTERPARTS

_OPENING = """\
<!-- Generated from the settings' docstrings by `make docs`. Do not edit. -->
# Settings

These are the flags that `--help` shows. Each is also a [recipe](recipes.md) key and a \
[Python](python.md) keyword, with underscores: `--batch-size 8` is `batch_size=8`. A setting \
without a stated default is off, 0 or unset. `--no-NAME` turns a switch off."""
_SHARED = "Several commands"


def page() -> str:
    """The whole of settings.md."""
    parts = [_OPENING]
    for title, groups in _sections().items():
        parts.append(f"## {title}")
        for users, lines in groups.items():
            parts += [f"For {users}:"] * (users != title) + ["\n".join(lines)]
    return "\n\n".join([*parts, *_reward_options(), *_trl_names()]) + "\n"


def _sections() -> dict[str, dict[str, list[str]]]:
    """By title, and then by the commands and methods that take them, the flags' lines."""
    takers = defaultdict(list)
    names = sorted((name for name in app if name[0] != "-"), key=lambda name: name != "train")
    for command in names:
        for title, key, line in _flags(command):
            takers[title, line].append(
                _train_methods(key) if command == "train" else f"`{command}`"
            )
    sections: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (title, line), users in takers.items():
        own = users[0].split()[0] if len(users) == 1 else _SHARED
        sections[title or own][", ".join(users)].append(line)
    return sections


def _flags(name: str) -> Iterator[tuple[str | None, str, str]]:
    """Each flag's group in the command's help, its key, and its line."""
    command = getattr(commands, name)
    if name == "train":  # Here each group names its methods, so a flag need not.
        notes = method_notes(name_methods=False)
        command = flags_from(config_class(), notes)(inspect.unwrap(command))
    for key, parameter in inspect.signature(command).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            kind, shown = get_args(parameter.annotation)
            usage = flag(key) if kind is bool else f"{flag(key)} {shown.metavar}"
            title = shown.group[0].name if shown.group else None
            yield title, key, f"- `{usage}`: {_escaped(shown.help)}"


def _train_methods(key: str) -> str:
    methods = sorted(registered().values(), key=lambda method: method.name)
    always = [one.name for one in methods if key not in refused_keys(one)]
    never = [one.name for one in methods if key in refused_keys(one, rounds=True)]
    if len(always) == len(methods):
        return "`train`"
    if len(always) + len(never) < len(methods):
        return f"`train` (with `--rounds`, or {_listed(always)})"
    return (
        f"`train` (not {_listed(never)})"
        if len(never) < len(always)
        else f"`train` ({_listed(always)})"
    )


def _reward_options() -> list[str]:
    lines = (
        f"- `{key}`: {_escaped(help_text(field).removesuffix(' Required.'))}"
        for key, field in RewardSpec.model_fields.items()
        if key != "use"
    )
    opening = "These follow a [reward](rewards.md) after commas, as in `--reward tfidf,weight=0.5`."
    return ["## Options of a reward", opening, "\n".join(lines)]


def _trl_names() -> list[str]:
    names = defaultdict(list)
    for name, counterpart in COUNTERPARTS.items():
        names[counterpart].append(name)
    lines = (
        f"- {_listed(theirs)}: {f'`{flag(ours)}`' if ours else 'none'}. {_escaped(note)}".rstrip()
        for (ours, note), theirs in names.items()
    )
    opening = "Each of [TRL's](trl.md) settings that has another name here, with ours."
    return ["## TRL's names", opening, "\n".join(lines)]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _escaped(text: str) -> str:
    return re.sub(r"[*<~]", r"\\\g<0>", text)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
