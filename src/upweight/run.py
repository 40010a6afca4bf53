"""The folder that `train` or `evaluate` wrote."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from upweight.runtime.files import Place, expanded

CONTINUING = ".continuing"
"""Marks a run that had finished, and has yet to finish again after it was made longer."""


@dataclass(frozen=True)
class Run:
    """A run folder. It can be passed wherever a path or a model is asked for."""

    path: Path

    @classmethod
    def at(cls, place: Place) -> Self:
        return cls(expanded(place))

    @property
    def model(self) -> Path:
        """The best model, in transformers or PEFT format."""
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def episodes(self) -> Path:
        """The folder of an online run's episodes, with a file for each rollout."""
        return self.path / "episodes"

    @property
    def rollouts(self) -> Path:
        """The folder of --keep-rollouts, with a file for each rollout."""
        return self.path / "rollouts"

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return json.loads((self.path / "summary.json").read_bytes())

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl so far, up to any that is damaged or half written."""
        rows = []
        with suppress(FileNotFoundError, ValueError):
            for line in (self.path / "metrics.jsonl").read_bytes().splitlines():
                rows.append(json.loads(line))
        return rows

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def earlier_results(self) -> list["Run"]:
        """The run as it was each time that it had finished, and was then trained further."""
        found = [path for path in self.path.glob("earlier/step-*") if path.name[5:].isdigit()]
        return [Run(path) for path in sorted(found, key=lambda path: int(path.name[5:]))]

    @property
    def begun(self) -> bool:
        """Whether there is work here to protect: an update or a result."""
        metrics = self.path / "metrics.jsonl"
        return (
            self.has_results
            or any(self.path.glob("checkpoints/state-[1-9]*"))
            or (metrics.is_file() and b'"loss":' in metrics.read_bytes())
        )

    @property
    def has_results(self) -> bool:
        """Whether there is a model with its verdict, even if the run is now going further."""
        return (self.path / "summary.json").exists()

    @property
    def finished(self) -> bool:
        return self.has_results and not (self.path / CONTINUING).exists()

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)
