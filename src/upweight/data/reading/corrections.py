"""An answer that someone corrected or edited counts as better than the one that it replaced."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

from upweight.data.cells import is_blank, verdict
from upweight.data.messages import trainable
from upweight.data.reading.references import scale_ends
from upweight.data.records import Completion, Example, Message
from upweight.data.rows import quote
from upweight.errors import UserError

_LAYOUTS = ("log", "labelled", "chat")

log = logging.getLogger(__name__)


def add_corrections(
    examples: Sequence[Example], layout: str, columns: Mapping[str, str], names: Collection[str]
) -> dict[str, str]:
    """In place, from the columns of these `names`, one for each file. Returns `columns`, in which
    "corrections" is set only if there were any.

    A correction is rated at the top of the scale, and what it replaced no higher than the middle.
    In a file without ratings, an answer that nobody changed counts as good.
    """
    columns, shown = (
        {k: v for k, v in columns.items() if k != "corrected"},
        ", ".join(sorted(names)),
    )
    answers = [one for example in examples for one in example.completions] if names else []
    if not (corrected := [one for one in answers if _correction(one, names)]):
        return columns
    if all(verdict(_correction(one, names)) is not None for one in corrected):
        log.warning("%r is not read: it says yes or no, and holds no corrected answer.", shown)
        return columns
    rows = {id(one.columns) for one in corrected}  # A row's answers and turns share its columns.
    is_plain = len(rows) == len(corrected) and not any(c.episode or c.sentences for c in corrected)
    if not is_plain or columns.keys() & {"rank", "turn_rewards"} or layout not in _LAYOUTS:
        log.warning("%r is not read: a correction needs a row with one plain answer.", shown)
        return columns
    rewards = [one.reward for one in answers if one.reward is not None]
    low, high = map(float, scale_ends(rewards or [0], columns))
    for example in examples:
        own = cast(list[Completion], example.completions)
        for place, one in enumerate(list(own)):
            reward = one.reward if rewards else high
            if text := _correction(one, names):
                reward = low if one.reward is None else min(one.reward, (low + high) / 2)
                own.append(replace(_with_text(one, text), reward=high, is_correction=True))
            own[place] = replace(one, reward=reward, logged_reward=one.reward)
    return columns | {"corrections": shown}


def _correction(answer: Completion, names: Collection[str]) -> str:
    """Empty if there is none."""
    for name in names:
        if isinstance(cell := answer.columns.get(name), list | dict) and cell:
            raise UserError(
                f"{name!r} should hold a corrected answer's text, not {quote(cell)}. "
                "Mend it, or give --corrected-column none."
            )
        if not is_blank(cell) and str(cell).split() != answer.text.split():
            return str(cell)
    return ""


def _with_text(answer: Completion, text: str) -> Completion:
    turns = answer.turns and [
        *answer.turns[: trainable(answer.turns)[-1]],
        Message(role="assistant", content=text),
    ]
    return replace(answer, text=text, turns=turns, rejected=False, components={})
