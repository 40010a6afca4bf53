"""What a run shows while it trains: in place on a terminal, and elsewhere as plain lines."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Self

from rich.columns import Columns
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from upweight.data.messages import message_text
from upweight.data.records import as_messages
from upweight.evaluation.labels import duration, number
from upweight.evaluation.records import Output, by_prompt, is_number
from upweight.evaluation.sample_text import answer_text
from upweight.runtime.progress import console, is_live
from upweight.runtime.terminal import printable, without_middle
from upweight.trainer_state import TrainerState, seconds_left

LINE_SECONDS = 10
SAMPLE_SECONDS = 60
"""The least time between two plain lines, and between two samples of one kind."""
_END_CHARACTERS = 80

# Each entry shows the first of its metrics that the run logs.
_SHOWN = (
    {"loss": "loss"},
    {"reward": "reward", "accuracy": "accuracy"},
    {"val/reward": "val reward", "val/accuracy": "val accuracy", "val/agreement": "val agreement"},
    {"teacher_kl": "teacher KL", "kl": "KL", "log_ratio": "log-ratio"},
    {"length": "length", "val/tokens": "val length"},
)
_STYLES = {"best": "green", "worst": "red"}

log = logging.getLogger(__name__)


class Display:
    """Holds each metric's latest value, since a row has only some of them."""

    def __init__(self, state: TrainerState) -> None:
        self._state, self._latest = state, dict[str, Any]()
        self._tokens, self._seconds = 0, 0.0
        self._last_shown: dict[str, float] = {}
        self._live = Live(console=console, transient=True) if is_live() else None

    def __enter__(self) -> Self:
        for row in self._state.log_history:  # A resumed run has some.
            self._latest |= row
        if self._live:
            self._live.update(self._panel())
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def count(self, tokens: int, seconds: float) -> None:
        """The work of one update, with any sampling and scoring that it waited for."""
        self._tokens += tokens
        self._seconds += seconds

    def show(self, row: Mapping[str, Any], samples: Sequence[Output] = ()) -> None:
        """A row of metrics.jsonl, and the answers that it was measured on."""
        state, is_update = self._state, "loss" in row
        self._latest |= row
        if self._live:
            self._live.update(self._panel())
        is_last = state.global_step >= state.max_steps
        if is_update and (is_last or (not self._live and self._is_due("line", LINE_SECONDS))):
            metrics = ", ".join(f"{label} {value}" for label, value in self._metrics())
            log.info("%s: %s.", self._position(), metrics)
        kind = "Sampled" if is_update else "Validation"
        if samples and self._is_due(kind, SAMPLE_SECONDS):
            # Every validation shows the same prompt, so that its answer can be seen to change.
            prompts = list(by_prompt(samples).values())
            self._print(kind, max(prompts, key=_spread) if is_update else prompts[0])

    def _is_due(self, kind: str, seconds: float) -> bool:
        now = time.monotonic()
        if is_due := now - self._last_shown.get(kind, -math.inf) >= seconds:
            self._last_shown[kind] = now
        return is_due

    def _position(self) -> str:
        return f"Update {self._state.global_step:,} of {self._state.max_steps:,}"

    def _metrics(self) -> list[tuple[str, str]]:
        state, shown = self._state, []
        for labels in _SHOWN:
            if name := next((name for name in labels if name in self._latest), None):
                shown.append((labels[name], number(self._latest[name], name.removeprefix("val/"))))
        if self._seconds:
            shown.append(("tokens/s", number(self._tokens / self._seconds)))
        if left := seconds_left(state.global_step, state.max_steps, state.seconds):
            shown.append(("time left", duration(left)))
        return shown

    def _panel(self) -> Group:
        bar = Table.grid(Column(no_wrap=True), Column(max_width=40), padding=(0, 1))
        done = ProgressBar(self._state.max_steps, self._state.global_step)
        bar.add_row(self._position(), done)
        cells = [Text.assemble((label, "dim"), " ", value) for label, value in self._metrics()]
        return Group(bar, Columns(cells, padding=(0, 2)))

    def _print(self, kind: str, answers: Sequence[Output]) -> None:
        heading, rows = f"{kind} at update {self._state.global_step:,}:", _sample_rows(answers)
        if not self._live:
            lines = (f"  {name:<6} {score:>6}  {text}" for name, score, text in rows)
            log.info("%s", "\n".join([heading, *lines]))
            return
        table = Table.grid(
            Column(no_wrap=True),
            Column(no_wrap=True, justify="right"),
            Column(overflow="fold"),
            padding=(0, 0, 0, 2),
            pad_edge=True,
        )
        for name, score, text in rows:
            style = _STYLES.get(name, "dim")
            table.add_row(Text(name, style), Text(score, style), Text(text))
        console.print(Group(Text(heading), table))


def _spread(answers: Sequence[Output]) -> float:
    rewards = [one.reward for one in answers if is_number(one.reward)]
    return max(rewards) - min(rewards) if rewards else -math.inf


def _sample_rows(answers: Sequence[Output]) -> list[tuple[str, str, str]]:
    """The prompt's last turn with its best and worst answer, or with one if none is better."""
    scored = [one for one in answers if is_number(one.reward)]
    ranked = sorted(scored, key=attrgetter("reward")) or answers
    differ = _spread(answers) > 0
    shown = {"best": ranked[-1], "worst": ranked[0]} if differ else {"answer": ranked[0]}
    rows = [("prompt", "", _line(message_text(as_messages(answers[0].prompt)[-1])))]
    return rows + [(name, number(o.reward), _line(answer_text(o))) for name, o in shown.items()]


def _line(text: str) -> str:
    """Without line breaks, so that a sample cannot be mistaken for a log message."""
    return printable(without_middle(" ".join(text.split()), _END_CHARACTERS), console.encoding)
