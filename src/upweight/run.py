"""The folder that `train` or `evaluate` wrote."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Run:
    """A run folder."""

    path: Path

    @property
    def model(self) -> Path:
        """The best model, in transformers or PEFT format."""
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return json.loads((self.path / "summary.json").read_bytes())

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def begun(self) -> bool:
        """Whether there is work here to protect: a checkpoint or a result."""
        return self.finished or any(self.path.glob("checkpoints/state-*"))

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").exists()

    def __fspath__(self) -> str:
        return str(self.path)
