"""Recipes of several stages, each a command of its own that may use the earlier ones."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from upweight.commands.announce import announce_stages
from upweight.commands.stages.commands import (
    check_command,
    dry_run_command,
    run_command,
    stored_record,
)
from upweight.commands.stages.plan import Stage, plan_stages
from upweight.commands.train import train
from upweight.data.reading.locations import is_local
from upweight.errors import UserError
from upweight.evaluation.measures import require_metrics
from upweight.evaluation.summary import Summary
from upweight.planning.request import Request
from upweight.planning.resolve import resolve
from upweight.rewards.catalog import check_rewards
from upweight.run import Run
from upweight.runtime.locks import require_unclaimed
from upweight.runtime.processes import on_first, together
from upweight.settings.base import as_list
from upweight.settings.yaml_files import as_yaml
from upweight.trainer_state import Callback
from upweight.training.run_folder import is_run_folder

Values = Mapping[str, Any]

_DATA = ("data", "val", "test", "keep")

log = logging.getLogger(__name__)


def train_stages(
    recipe: Values, flags: Values, changes: Values, callbacks: Sequence[Callback] = ()
) -> Run:
    """Run each stage in OUT/NAME, skipping finished ones and resuming a begun one."""
    stages = plan_stages(recipe, flags, changes)
    common = {**recipe, **flags}
    with together(str(common.get("device", "auto"))):
        on_first(partial(_check_settings, stages))
        unread = [stage for stage in stages if stage.command == "train" and not stage.begun]
        for position, stage in enumerate(stages, start=1):
            if not common.get("dry_run"):
                later = [other for other in unread if other != stage]
                unread = on_first(partial(_check_ahead, later, stages))
            log.info("\nStage %d of %d: %s", position, len(stages), stage.name)
            if common.get("dry_run"):
                _dry_run(stage, stages)
            else:
                _run(stage, callbacks)
        return _conclude(stages)


def _run(stage: Stage, callbacks: Sequence[Callback]) -> None:
    if stage.command != "train":
        run_command(stage)
        return
    request = _request(stage)  # Only now, since an earlier stage's model brings settings.
    if stage.finished and not request.goes_further and _is_removed(request):
        log.info("%s is already finished.", stage.out)
    else:
        train(request, callbacks)


def _is_removed(request: Request) -> bool:
    """Whether its data was a local file or folder, and has been removed for room."""
    paths = map(Path, as_list((request.stored or {})["data"]))
    return all(path.is_absolute() and not is_local(str(path)) for path in paths)


def _conclude(stages: Sequence[Stage]) -> Run:
    runs = {s.name: Run(s.out) for s in stages if s.command in ("train", "evaluate")}
    if all(stage.finished for stage in stages):
        announce_stages({name: Summary(**run.summary) for name, run in runs.items()})
    return next(reversed(runs.values()), Run(stages[-1].out.parent))


def _request(stage: Stage) -> Request:
    return Request.of({**stage.values, "resume": stage.begun})


def _pending(stage: Stage, stages: Sequence[Stage], *keys: str) -> list[Stage]:
    """The unfinished earlier stages that these settings, or else any, name."""
    earlier = stages[: stages.index(stage)]
    return [other for other in earlier if not other.finished and stage.uses(other, *keys)]


def _check_settings(stages: Sequence[Stage]) -> None:
    """Refuse now what would otherwise stop a late stage, after hours of the earlier ones."""
    if not any(
        is_run_folder(Run(stage.out)) or stored_record(stage) is not None for stage in stages
    ):
        require_unclaimed(stages[0].out.parent)
    for stage in stages:
        if stage.begun and (gone := _pending(stage, stages)):
            raise UserError(
                f"{stage.out} was made from an earlier {gone[0].name} stage, which is gone or "
                "has yet to run. Remove it too, or choose another --out."
            )
        try:
            if stage.command == "train":
                request = _request(stage)
                check_rewards(request.settings.reward)
                require_metrics(request.settings.metrics)
                request.require_possible(is_whole=True)
                if request.goes_further:
                    _require_unused_so_far(stage, stages)
            else:
                check_command(stage)
        except UserError as error:
            raise UserError(f"Stage {stage.name}: {error}") from None


def _require_unused_so_far(stage: Stage, stages: Sequence[Stage]) -> None:
    for later in stages[stages.index(stage) + 1 :]:
        if later.begun and later.uses(stage):
            raise UserError(
                f"Training it for longer would change what {later.out} was made from. "
                "Remove that stage first, or choose another --out."
            )


def _check_ahead(unread: Sequence[Stage], stages: Sequence[Stage]) -> list[Stage]:
    """Check each later stage's data and model as soon as its data exists. Returns the others."""
    waiting = [stage for stage in unread if _pending(stage, stages, *_DATA)]
    for stage in (stage for stage in unread if stage not in waiting):
        settings = resolve(_request(stage), _stand_in(stage, stages)).settings
        if not _pending(stage, stages, "model", "base_model", "tokenizer"):
            from upweight.models.storage.source import ModelSource  # imports torch

            ModelSource.find(settings)
    return waiting


def _dry_run(stage: Stage, stages: Sequence[Stage]) -> None:
    if stage.command != "train":
        dry_run_command(stage, inputs_exist=not _pending(stage, stages))
    elif awaited := _pending(stage, stages, *_DATA):
        log.info("Its data is not checked, since %s has yet to write it.", awaited[0].name)
        log.info("\n%s", as_yaml(_request(stage).settings.resolved()).rstrip())
    else:
        train(_request(stage), stand_in=_stand_in(stage, stages))


def _stand_in(stage: Stage, stages: Sequence[Stage]) -> str | None:
    """The model to estimate from, where an earlier stage has yet to make this one's."""
    for maker in _pending(stage, stages, "model"):
        return _stand_in(maker, stages) or maker.values.get("model")
    return None
