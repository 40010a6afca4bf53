"""The folder that `train` or `evaluate` wrote."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from upweight.runtime.files import Place, expanded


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
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return json.loads((self.path / "summary.json").read_bytes())

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def begun(self) -> bool:
        """Whether there is work here to protect: an update or a result."""
        metrics = self.path / "metrics.jsonl"
        return (
            self.finished
            or any(self.path.glob("checkpoints/state-[1-9]*"))
            or (metrics.is_file() and b'"loss":' in metrics.read_bytes())
        )

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").exists()

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)
