"""TensorBoard, Weights & Biases and accelerate's other trackers: metrics, and tables of samples."""

import html
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from upweight.errors import UserError
from upweight.evaluation.records import Output, component_names
from upweight.evaluation.sample_text import answer_text, prompt_text
from upweight.runtime.files import write_text
from upweight.runtime.terminal import printable

_TAKE_TABLES = ("tensorboard", "wandb", "mlflow", "clearml")

log = logging.getLogger(__name__)


def check_trackers(names: Sequence[str], with_tables: bool = False) -> None:
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(
                f"Unknown tracker {name!r}. Choose from {sorted(LOGGER_TYPE_TO_CLASS)}."
            )
        if name not in installed:
            raise UserError(f"The tracker {name} is not installed: pip install {name}")
        if with_tables and name not in _TAKE_TABLES:
            log.warning("%s gets only metrics. Tables go to %s.", name, ", ".join(_TAKE_TABLES))


class Trackers:
    """Logs to every named tracker. Prompts and answers are sent only `with_tables`."""

    def __init__(self, folder: Path, names: Sequence[str] = (), with_tables: bool = False) -> None:
        self._folder, self._names, self._with_tables = folder, names, with_tables
        self._started: dict[str, Any] = {}

    def start(self, config: Mapping[str, Any]) -> None:
        scalars = {k: v if isinstance(v, int | float | str) else str(v) for k, v in config.items()}
        for name in self._names:
            PartialState()  # Some trackers, such as wandb's, fail unless one has been made.
            kind = LOGGER_TYPE_TO_CLASS[name]
            place = (name, self._folder) if kind.requires_logging_directory else ("upweight",)
            self._started[name] = tracker = self._wandb(kind) if name == "wandb" else kind(*place)
            tracker.start()
            tracker.store_init_configuration(scalars)

    def _wandb(self, kind: Any) -> Any:
        """The run's folder keeps its id there, so that a resumed run goes on in the same charts."""
        if not (file := self._folder / "wandb_id.txt").exists():
            write_text(file, os.environ.get("WANDB_RUN_ID") or uuid4().hex)
        project = os.environ.get("WANDB_PROJECT") or "upweight"
        return kind(project, id=file.read_text(encoding="utf-8"), resume="allow")

    def log(self, row: Mapping[str, Any], samples: Sequence[Output] = ()) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        title = "rollouts" if "loss" in row else "validation"
        for name, tracker in self._started.items():
            tracker.log(numbers, step=row["step"])
            if samples and self._with_tables and name in _TAKE_TABLES:
                _log_table(tracker, title, samples, row["step"])

    def finish(self) -> None:
        for tracker in self._started.values():
            tracker.finish()


def _log_table(tracker: Any, title: str, samples: Sequence[Output], step: int) -> None:
    names = component_names(samples)
    columns = ["prompt", "completion", "reward", *(f"reward/{name}" for name in names)]
    rows = [
        [printable(prompt_text(one.prompt)), printable(answer_text(one)), one.reward]
        + [one.score(name) for name in names]
        for one in samples
    ]
    if tracker.name == "tensorboard":  # It shows text as Markdown, which leaves HTML alone.
        lines = [_html_row("th", columns), *(_html_row("td", row) for row in rows)]
        tracker.writer.add_text(title, f"<table>{''.join(lines)}</table>", step)
        tracker.writer.flush()
    elif tracker.name == "mlflow":
        import mlflow

        # A file for each step, since adding to one table would read and write all of it.
        by_column = {name: [row[n] for row in rows] for n, name in enumerate(columns)}
        mlflow.log_table(by_column, f"{title}/{step:06}.json")
    else:
        tracker.log_table(title, columns=columns, data=rows, step=step)


def _html_row(tag: str, values: Sequence[Any]) -> str:
    texts = ("" if v is None else f"{v:g}" if isinstance(v, float) else str(v) for v in values)
    cells = (html.escape(text).replace("\n", "<br>") for text in texts)
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"
