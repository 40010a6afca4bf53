"""Finding a column by name, where dots reach into nested values."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_MISSING: Any = object()


def lookup(columns: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """The value of a column such as `reward_model.ground_truth`, or `default` if there is none.

    In a list, a number picks an item (`turns.-1`), and a name picks that field of every item.
    """
    found = _within(columns, name)
    return default if found is _MISSING else found


def has_column(columns: Mapping[str, Any], name: str) -> bool:
    return _within(columns, name) is not _MISSING


def _within(value: Any, name: str) -> Any:
    if isinstance(value, str):  # A table holds nested values as JSON.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        if name in value:
            return value[name]
        # A key may hold dots of its own.
        keys = (key for key in value if name.startswith(f"{key}."))
        found = (_within(value[key], name.removeprefix(f"{key}.")) for key in keys)
        return next((one for one in found if one is not _MISSING), _MISSING)
    if not isinstance(value, list):
        return _MISSING
    index, _, rest = name.partition(".")
    if not re.fullmatch(r"-?[0-9]{1,9}", index):
        fields = [_within(item, name) for item in value]
        if all(field is _MISSING for field in fields):
            return _MISSING
        return [None if field is _MISSING else field for field in fields]
    if not -len(value) <= int(index) < len(value):
        return _MISSING
    return _within(value[int(index)], rest) if rest else value[int(index)]
