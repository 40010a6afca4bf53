"""All that is decided about a run, and plan.json, which keeps it for as long as the run lasts."""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, ValidationError

from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.planning.changes import Contents
from upweight.run import Run
from upweight.runtime.files import write_text
from upweight.runtime.processes import first_only
from upweight.runtime.terminal import counted
from upweight.runtime.versions import NewerFormatError, read_versioned
from upweight.settings.yaml_files import as_yaml

FORMAT_VERSION = 1
_FILE = "plan.json"
_ID_DIGITS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Nothing after `resolve` changes it, and a resumed run gets the same one."""

    settings: TrainConfig
    """With the method chosen, and every limit and rate settled."""
    splits: Splits
    select: Sequence[str]
    """The first of these that validation gives chooses the best model. If none, the last."""
    sources: Mapping[str, Sequence[Example]]
    """What the splits were drawn from, by the setting that names it: data, val, test or keep."""
    asked: Sequence[str]
    """The settings that the user gave."""
    warnings: Sequence[str] = ()
    """For the verdict."""
    is_resumed: bool = False
    is_finished: bool = False
    """Whether the run has already done all that is asked."""
    drawn: Splits | None = None
    """The splits as they stand in the `sources`, before any tools were listed in them."""

    @property
    def run(self) -> Run:
        return Run.at(self.settings.out)


class StoredSplit(BaseModel, defer_build=True):
    """The prompts of one split, which keep the order of their source."""

    source: str
    ids: str
    """End to end, in hexadecimal."""

    def drawn_from(self, sources: Mapping[str, Sequence[Example]]) -> list[Example]:
        ids = {self.ids[at : at + _ID_DIGITS] for at in range(0, len(self.ids), _ID_DIGITS)}
        return [one for one in sources[self.source] if _id(one) in ids] if ids else []


class StoredPlan(BaseModel, defer_build=True):
    """plan.json."""

    settings: dict[str, Any]
    asked: list[str]
    select: list[str]
    warnings: list[str]
    sources: dict[str, Any]
    splits: dict[str, StoredSplit]


@first_only
def store_plan(plan: Plan) -> None:
    """config.yaml has the same settings, as a recipe for the user."""
    run, settings, drawn = plan.run, plan.settings.resolved(), plan.drawn or plan.splits
    if plan.is_resumed and not (run.path / _FILE).exists():
        for file in filter(Path.is_file, (run.config, run.path / "sampled.jsonl")):
            shutil.copy2(file, file.with_stem(f"{file.stem}.original"))
    stored = StoredPlan(
        settings=settings,
        asked=list(plan.asked),
        select=list(plan.select),
        warnings=list(plan.warnings),
        sources={key: contents_of(some) for key, some in plan.sources.items()},
        splits={name: _stored(split, plan.sources) for name, split in drawn.by_name.items()},
    )
    write_text(
        run.path / _FILE, json.dumps({"format_version": FORMAT_VERSION, **stored.model_dump()})
    )
    write_text(run.config, as_yaml(settings))


def load_plan(run: Run) -> StoredPlan | None:
    """None if there is none that can be read."""
    if not (path := run.path / _FILE).is_file():
        return None
    try:
        return StoredPlan.model_validate(read_versioned(path, FORMAT_VERSION, ""))
    except NewerFormatError:
        raise
    except (UserError, ValidationError):
        log.warning("%s is damaged, so the plan is made again from %s.", path, run.config.name)
        return None


def contents_of(examples: Sequence[Example]) -> Contents:
    digest = xxhash.xxh3_128()
    for example in examples:
        digest.update(ascii((example.key, example.columns)).encode())
        for one in example.completions:
            # An answer's columns may list all of its prompt's answers, which would be quadratic.
            columns = None if one.columns is example.columns else one.columns
            said = one.text, one.turns, one.episode, columns
            rated = one.reward, one.rejected, one.ranking, [*map(tuple, one.sentences)]
            digest.update(ascii((said, rated)).encode())
    answers = sum(len(example.completions) for example in examples)
    size = f"{counted(len(examples), 'prompt')} with {counted(answers, 'answer')}"
    return {"size": size, "digest": digest.hexdigest()}


def _stored(split: Sequence[Example], sources: Mapping[str, Sequence[Example]]) -> StoredSplit:
    owners = (key for key, some in sources.items() if any(one is split[0] for one in some))
    return StoredSplit(source=next(owners) if split else "data", ids="".join(map(_id, split)))


def _id(example: Example) -> str:
    return xxhash.xxh3_64_hexdigest(example.key.encode())
