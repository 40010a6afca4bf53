"""Finding the columns that rate answers: rewards, labels, ranks and lists of them."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from upweight.data.cells import (
    is_list,
    is_score,
    is_unscored,
    mostly_scores,
    structure,
    verdict,
)
from upweight.data.columns import (
    MORE_REWARDS,
    NAMES,
    RANKS,
    all_columns,
    looks_like_scores,
    named,
    plain,
    values_of,
)
from upweight.data.rows import CellError, Row
from upweight.errors import UserError

SCORE_ROLES = ("reward", "chosen_reward", "rejected_reward", "label", "components")
_RATING = (*SCORE_ROLES, "sentences", "rank")

log = logging.getLogger(__name__)


def has_scores(layout: str, columns: Mapping[str, str]) -> bool:
    """Ranks count as scores, unless they only order the answers within one row."""
    ranks = () if layout == "ranked" else ("rank",)
    others = "sentences", "turn_rewards", "corrections"
    return not columns.keys().isdisjoint((*SCORE_ROLES, *others, *ranks))


def with_scores(sample: Sequence[Row], columns: Mapping[str, str], listed: bool) -> dict[str, str]:
    """`columns`, plus those that hold scores. `listed` says that a row has a list of answers."""
    found = dict(columns)

    def unused(role: str) -> list[str]:
        return named([c for c in all_columns(sample) if c not in found.values()], NAMES[role])

    for column in unused("components")[:1]:
        found["components"] = column
    if "chosen" in found:
        for column in named(all_columns(sample), ["reward", "rewards"]):
            if any(map(is_list, values_of(sample, column))):
                found.setdefault("reward", column)
        sides = ("chosen_reward", "rejected_reward")
        if "reward" not in found and all(map(unused, sides)):
            found |= {role: unused(role)[0] for role in sides}
    else:
        for column in named(all_columns(sample), ["label"]):
            if (values := values_of(sample, column)) and None not in map(verdict, values):
                found["label"] = column
        rewards = unused("reward")
        if not (rewards or found.keys() & {"label", "components"} or unused("sentences")):
            rewards = [c for c in unused("maybe_reward") if mostly_scores(values_of(sample, c))]
        if rewards:
            found.setdefault("reward", rewards[0])
    return found if unused("sentences") else _with_other_names(sample, found, listed)


def _with_other_names(sample: Sequence[Row], found: dict[str, str], listed: bool) -> dict[str, str]:
    """Add a rank, or a reward under a less usual name."""
    if re.search(r"(^|[_.])rank(s|ings?)?($|_)", plain(found.get("reward", ""))):
        found["rank"] = found.pop("reward")
    if "chosen" in found or found.keys() & _RATING:
        return found
    free = [name for name in _score_like(sample, found) if not listed or _holds_lists(sample, name)]
    labels = ("labels", *NAMES["maybe_reward"]) if listed else ()
    if rewards := named(free, [*MORE_REWARDS, *labels]):
        found["reward"] = rewards[0]
    elif (ranks := named(free, RANKS)) and (
        listed or _tells_answers_apart(sample, ranks[0], found)
    ):
        found["rank"] = ranks[0]
    return found


def other_scores(sample: Sequence[Row], columns: Mapping[str, str]) -> str | None:
    """Warn of scores that are not read. If the answers have no others, return the question."""
    # `upweight score` leaves the old scores in place, and `labels` often holds token ids.
    unread = [] if "components" in columns else _score_like(sample, columns)
    others = [name for name in unread if plain(name) != "labels"]
    if "reward" in columns and "components" not in columns and "chosen" not in columns:
        label = [columns["label"]] if "label" in columns else []
        _require_one_name(sample, columns["reward"], others + label)
    elif "label" in columns:
        _require_one_name(sample, columns["label"], others)
    if columns.keys().isdisjoint((*_RATING, "chosen")):
        others += _nested_scores(sample, columns)
    if not others:
        return None
    where = sample[0].where
    if "chosen" in columns:
        log.warning(f"{where}: the scores in {others} are not read. The pair's order counts.")
    elif used := next((columns[role] for role in _RATING if role in columns), None):
        log.warning(
            f"{where}: the scores are those in {used!r}, not {others}. See --reward-column."
        )
    else:
        return (
            f"{where}: which of the columns {others} is the reward? Name it with --reward-column, "
            "or give --reward-column none to read the answers without scores."
        )
    return None


def rank_rewards(ranks: Sequence[float | None]) -> list[float | None]:
    """From 1 for the best of a row's answers to 0 for the worst."""
    given = [rank for rank in ranks if rank is not None]
    best, worst = min(given, default=0), max(given, default=0)
    return [None if rank is None else 1 - (rank - best) / (worst - best or 1) for rank in ranks]


def two_names(row: Row, usual: str, other: str) -> UserError:
    return row.error(
        other,
        f"other rows have their score in {usual!r}. Give it one name in all rows if it is on one "
        "scale, or name the column to read with --reward-column.",
    )


def _require_one_name(sample: Sequence[Row], used: str, others: Sequence[str]) -> None:
    """Refuse a column that is filled only where `used` is empty: one score under two names."""
    for other in others:
        rows = [row for row in sample if not is_unscored(row.values.get(other))]
        if rows and all(is_unscored(row.values.get(used)) for row in rows):
            raise two_names(rows[0], used, other)


def _nested_scores(sample: Sequence[Row], columns: Mapping[str, str]) -> list[str]:
    """Scores within a column of mappings, such as `metadata.rating`."""
    read = {column for role, column in columns.items() if role != "metadata"}
    found = defaultdict(list)
    for row in sample:
        for column, cell in row.values.items():
            for key, value in cell.items() if isinstance(cell, dict) and column not in read else ():
                if looks_like_scores(str(key)) and not is_unscored(value):
                    found[f"{column}.{key}"].append(value)
    return [name for name, values in found.items() if _are_scores(values)]


def _score_like(sample: Sequence[Row], columns: Mapping[str, str]) -> list[str]:
    """The free columns that both their names and their values mark as scores."""
    free = (name for name in all_columns(sample) if name not in columns.values())
    names = filter(looks_like_scores, free)
    return [name for name in names if _are_scores(values_of(sample, name))]


def _are_scores(values: Sequence[Any]) -> bool:
    readable = 0
    for value in values:
        with suppress(CellError):
            items = listed if isinstance(listed := structure(value), list) else [value]
            readable += any(map(is_score, items))
    return readable * 2 > len(values)


def _holds_lists(sample: Sequence[Row], column: str) -> bool:
    return any(str(value).lstrip().startswith("[") for value in values_of(sample, column))


def _tells_answers_apart(sample: Sequence[Row], column: str, columns: Mapping[str, str]) -> bool:
    """Whether the column differs between answers to one prompt. If not, it may rank prompts."""
    seen = defaultdict(set)
    for row in sample:
        chat = row.values.get(columns.get("messages", ""))
        prompt = chat[:-1] if isinstance(chat, list) else row.values.get(columns.get("prompt", ""))
        seen[str(prompt)].add(str(row.values.get(column)))
    return any(len(ranks) > 1 for ranks in seen.values())
