"""Writing what a run has made: its model, its verdict and its report."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upweight.commands.announce import announce, offer_comparison
from upweight.data.records import Example
from upweight.evaluation.results import Results
from upweight.evaluation.trained_prompts import store_ids
from upweight.methods.config import TrainConfig
from upweight.models.storage.model_card import update_model_card, write_model_card
from upweight.models.storage.signature import signature
from upweight.planning.plan import Plan
from upweight.planning.prompts import as_trained, usual_system_prompt
from upweight.runtime.files import atomic
from upweight.runtime.processes import first_only, on_first
from upweight.runtime.shards import gathered
from upweight.settings.stored import store_settings
from upweight.training.loader import Learner
from upweight.training.run_folder import (
    mark_finished,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What training gave. Its model is already in the run's folder."""

    results: Results
    base: str
    """The model that was trained, or the one under its adapter."""


@dataclass
class ModelWriter:
    """Saves the model in training, with what others need in order to use it as it was trained."""

    learner: Learner
    settings: TrainConfig
    train: Sequence[Example]
    base: str
    trained: set[bytes]
    """The ids of its training prompts, those of earlier runs included."""

    def __post_init__(self) -> None:
        self._base_signature = on_first(lambda: signature(self.base))

    def write(self, path: Path) -> None:
        with gathered() if self.learner.hardware.sharded else nullcontext():
            on_first(lambda: self._write(path))

    def _write(self, path: Path) -> None:
        with atomic(path) as folder:
            self.learner.save(folder)
            base = self._base_signature if (folder / "adapter_config.json").exists() else None
            asked, system = as_trained(self.settings, self.train), usual_system_prompt(self.train)
            store_settings(asked, folder, base, system)
            store_ids(self.trained, folder)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's, which holds local paths.
            # Training changes only the weights, and the owner may have edited the other files.
            for file in list(filter(Path.is_file, folder.rglob("*"))):
                if ".safetensors" not in file.name and (path / file.relative_to(folder)).exists():
                    file.unlink()


@first_only
def publish(plan: Plan, outcome: Outcome) -> None:
    run, settings, base, results = plan.run, plan.settings, outcome.base, outcome.results
    facts = {key: settings.resolved()[key] for key in ("method", "model", "data", "seed")}
    findings = _findings(results.summary.model_dump())
    if not update_model_card(
        run.model, _findings(run.summary) if run.has_results else [], findings
    ):
        write_model_card(run.model, base, facts, findings)
    results.save(run.path)
    mark_finished(run)
    announce(results)
    log.info("Model: %s\nReport: %s", run.model, run.report)
    offer_comparison(run, results)


def _findings(summary: Mapping[str, Any]) -> list[str]:
    warnings = (f"Warning: {warning}" for warning in summary["warnings"])
    return [summary["verdict"], *summary["notes"], *warnings]
