"""When each logged answer was rated."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from upweight.data.cells import is_blank
from upweight.data.columns import named
from upweight.data.lookup import lookup
from upweight.data.rating_model import rated_places
from upweight.data.records import Completion, Example
from upweight.data.rows import quote
from upweight.data.splits import has_ratings
from upweight.errors import UserError

_NAMES = ("rated_at", "timestamp", "created_at", "createdat", "created", "datetime", "date", "ts")
"""Not `time`, which is as often a latency."""

log = logging.getLogger(__name__)


def find_date_column(examples: Sequence[Example], given: str | None) -> str | None:
    """The one that was `given`, or that has a usual name and can be read."""
    if given == "none":
        return given
    answers = [one for example in examples for one in example.completions]
    found = given or next(iter(named({name for a in answers for name in a.columns}, _NAMES)), None)
    if not found:
        return None
    if not (has_ratings(examples) and rated_places(examples)):
        if given:
            log.warning("--date-column is not used: it dates ratings of single, plain answers.")
        return None
    try:
        order_of(answers, found)
    except UserError as error:
        if given:
            raise
        log.warning("The ratings' dates are not used. %s", error)
        return None
    return found


def order_of(answers: Sequence[Completion], column: str) -> np.ndarray:
    """Each answer's rank in time, from 1. Equal dates share one, and no date is the oldest."""
    cells = [lookup(one.columns, column) for one in answers]
    if not (dated := [place for place, cell in enumerate(cells) if not is_blank(cell)]):
        raise UserError(f"No row has a value in {column!r}. Check --date-column.")
    readings = _readings([str(cells[place]).strip() for place in dated])
    orders = [np.unique(times, return_inverse=True)[1] for times in readings]
    if not orders or not np.array_equal(orders[0], orders[-1]):
        problem = "may begin with the day or the month" if orders else "cannot all be read"
        raise UserError(
            f"The dates in {column!r}, such as {quote(cells[dated[0]])}, {problem}. "
            "Write them as in 2026-03-31, or give --date-column none."
        )
    order = np.zeros(len(answers), dtype=int)
    order[dated] = orders[0] + 1
    return order


def _readings(cells: list[str]) -> list[np.ndarray]:
    """As numbers, which keep their order in any unit; as ISO dates; or in each order that fits."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    with suppress(ValueError):
        return [np.array(cells, dtype=float)]
    with suppress(ValueError):
        return [pd.to_datetime(cells, format="ISO8601", utc=True).asi8]
    with warnings.catch_warnings(action="ignore"):  # That it had to overrule `dayfirst`.
        forms = {guess_datetime_format(cells[0], dayfirst) for dayfirst in (False, True)}
    found = []
    for form in forms - {None}:
        with suppress(ValueError):
            found.append(pd.to_datetime(cells, format=form, utc=True).asi8)
    if found:
        return found
    with suppress(ValueError):  # Each by itself, which can swap day and month from row to row.
        read = partial(pd.to_datetime, cells, format="mixed", utc=True)
        return [read(dayfirst=dayfirst).asi8 for dayfirst in (False, True)]
    return []
