"""TensorBoard, Weights & Biases and accelerate's other trackers: metrics, and tables of samples."""

import html
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from upweight.errors import UserError
from upweight.evaluation.records import Output, component_names
from upweight.evaluation.sample_text import answer_text, prompt_text
from upweight.runtime.terminal import printable

log = logging.getLogger(__name__)


class Table(NamedTuple):
    """Samples with their scores, one to a row."""

    title: str
    columns: list[str]
    rows: list[list[Any]]

    @classmethod
    def of(cls, title: str, samples: Sequence[Output]) -> "Table":
        names = component_names(samples)
        rows = [
            [printable(prompt_text(one.prompt)), printable(answer_text(one)), one.reward]
            + [one.score(name) for name in names]
            for one in samples
        ]
        scores = ["reward", *(f"reward/{name}" for name in names)]
        return cls(title, ["prompt", "completion", *scores], rows)


def check_trackers(names: Sequence[str], with_tables: bool = False) -> None:
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(
                f"Unknown tracker {name!r}. Choose from {sorted(LOGGER_TYPE_TO_CLASS)}."
            )
        if name not in installed:
            raise UserError(f"The tracker {name} is not installed: pip install {name}")
        if with_tables and name not in _TABLE_WRITERS:
            log.warning("%s gets only metrics. Tables go to %s.", name, ", ".join(_TABLE_WRITERS))


class Trackers:
    """Sends each of them the same. Users' text leaves the machine only `with_tables`."""

    def __init__(self, folder: Path, names: Sequence[str] = (), with_tables: bool = False) -> None:
        self._folder, self._names, self._with_tables = folder, names, with_tables
        self._started: dict[str, Any] = {}

    def start(self, config: Mapping[str, Any]) -> None:
        scalars = {k: v if isinstance(v, int | float | str) else str(v) for k, v in config.items()}
        for name in self._names:
            PartialState()  # Some trackers, such as wandb's, fail unless one has been made.
            kind = LOGGER_TYPE_TO_CLASS[name]
            place = (name, self._folder) if kind.requires_logging_directory else ("upweight",)
            self._started[name] = tracker = kind(*place)
            tracker.start()
            tracker.store_init_configuration(scalars)

    def log(self, row: Mapping[str, Any], samples: Sequence[Output] = ()) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        title = "rollouts" if "loss" in row else "validation"
        for name, tracker in self._started.items():
            tracker.log(numbers, step=row["step"])
            if samples and self._with_tables and name in _TABLE_WRITERS:
                _TABLE_WRITERS[name](tracker, Table.of(title, samples), row["step"])

    def finish(self) -> None:
        for tracker in self._started.values():
            tracker.finish()


def _to_tensorboard(tracker: Any, table: Table, step: int) -> None:
    """It shows text as Markdown, which leaves a block of HTML alone."""

    def cell(value: Any) -> str:
        text = "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
        return html.escape(text).replace("\n", "<br>")

    rows = [("th", table.columns), *(("td", row) for row in table.rows)]
    lines = ("".join(f"<{tag}>{cell(value)}</{tag}>" for value in row) for tag, row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    tracker.writer.add_text(table.title, f"<table>{body}</table>", step)
    tracker.writer.flush()


def _to_mlflow(tracker: Any, table: Table, step: int) -> None:
    """A file for each step, since adding to one table would read and write all of it."""
    import mlflow

    columns = {name: [row[n] for row in table.rows] for n, name in enumerate(table.columns)}
    mlflow.log_table(columns, f"{table.title}/{step:06}.json")


def _through_accelerate(tracker: Any, table: Table, step: int) -> None:
    tracker.log_table(table.title, columns=table.columns, data=table.rows, step=step)


_TABLE_WRITERS: dict[str, Callable[[Any, Table, int], None]] = {
    "tensorboard": _to_tensorboard,
    "wandb": _through_accelerate,
    "mlflow": _to_mlflow,
    "clearml": _through_accelerate,
}
