"""`train`: resolve a request into a plan, build it, run it, and publish the outcome."""

import logging
from collections.abc import Sequence

from upweight.planning.plan import Plan
from upweight.planning.request import Request
from upweight.planning.resolve import resolve
from upweight.planning.run_identity import warn_of_later_edits
from upweight.run import Run
from upweight.runtime.processes import together
from upweight.runtime.progress import recorded_messages
from upweight.sampling.episodes.sessions import closing_environments
from upweight.settings.yaml_files import as_yaml
from upweight.trainer_state import Callback
from upweight.training.run_folder import claimed

log = logging.getLogger(__name__)


def train(
    request: Request,
    callbacks: Sequence[Callback] = (),
    shares_folder: bool = False,
    stand_in: str | None = None,
) -> Run:
    """With `shares_folder`, the caller has checked `out` and put files of its own there.

    A dry run estimates from the model `stand_in`, where its own does not exist yet.
    """
    with together(request.settings.device), closing_environments():
        if not shares_folder:
            request.require_possible()
        with recorded_messages() as messages:
            plan = resolve(request, stand_in)
        if plan.settings.dry_run:
            _describe(plan, stand_in)
        elif plan.is_finished:
            log.info("%s is already finished.", plan.run)
            warn_of_later_edits(plan.run, plan.settings.resolved())
        else:
            _carry_out(plan, callbacks, messages)
    return plan.run


def _carry_out(plan: Plan, callbacks: Sequence[Callback], messages: Sequence[str]) -> None:
    from upweight.commands.publish import publish  # These import torch.
    from upweight.commands.trainer import build
    from upweight.planning.starting_models import require_models

    require_models(plan)
    with claimed(plan.run, plan.is_resumed, messages), build(plan, callbacks) as trainer:
        publish(plan, trainer.run())


def _describe(plan: Plan, stand_in: str | None) -> None:
    from upweight.planning.estimate import describe_estimate  # These import torch.
    from upweight.planning.micro_batch import with_micro_batch

    settings, splits = plan.settings, plan.splits
    log.info("\n%s", as_yaml(settings.resolved()).rstrip())
    log.info("\n%s", describe_estimate(with_micro_batch(settings, splits), splits, stand_in))
