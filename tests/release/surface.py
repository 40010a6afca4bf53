"""What programs call: exports, keywords, flags and recipes."""

import dataclasses
import inspect

import pytest

import upweight

NICE = "inputs/rewards.py:nice"
ABSENT = "./absent.jsonl"
"""Settings are checked before data is read, so an error that names this file has accepted them."""

REQUIRED = {
    "train": {"model": "inputs/llama", "reward": NICE},
    "score": {"reward": NICE},
    "generate": {"model": "inputs/llama"},
    "evaluate": {"model": "inputs/llama"},
    "correct": {"teacher": "folder:handoff"},
    "read": {},
    "load_policy": {},
    "compare": {},
}


def refusal(function, settings):
    """Why `function` does not take these settings, or None if it does."""
    given = REQUIRED[function] | {"data": ABSENT, "out": "out.jsonl"}
    if function == "read":
        given = {"data": ABSENT}
    elif function == "load_policy":
        given = {"model": ABSENT}
    elif function == "compare":
        given = {"runs": [ABSENT, ABSENT]}
    with pytest.raises(upweight.UserError) as raised:
        getattr(upweight, function)(**given | settings)
    message = str(raised.value)
    # METEOR's dictionary, which few machines have, is looked for between the two.
    return None if "absent.jsonl" in message or "WordNet" in message else message


def parameters(function):
    def default(parameter):
        return "required" if parameter.default is parameter.empty else repr(parameter.default)

    return [
        {"name": one.name, "kind": one.kind.name, "default": default(one)}
        for one in inspect.signature(function).parameters.values()
    ]


def attributes(kind):
    names = [one.name for one in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted(name for name in {*dir(kind), *names} if not name.startswith("_"))
