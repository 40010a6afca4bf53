"""`judge`: reply to the requests in a hand-off folder."""

import logging
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from upweight.errors import UserError
from upweight.judges.handoff import Round
from upweight.judges.judge import Judge, command_judge
from upweight.judges.person import rate
from upweight.judges.records import Reply, Request
from upweight.runtime.locks import LOCK, LockedError, locked
from upweight.runtime.progress import progress
from upweight.runtime.terminal import counted, inflected
from upweight.settings.judges import WorkerSettings

PAUSE = 1.0

log = logging.getLogger(__name__)


def judge(settings: WorkerSettings) -> None:
    folder = Path(settings.folder).expanduser()
    if not (settings.watch or Round.all_in(folder)):
        raise UserError(
            f"{folder} holds no round of requests. Name the DIR of --reward judge:folder:DIR, "
            "and add --watch to wait for the first."
        )
    worker = command_judge(settings.judge, settings) if settings.judge else None
    with nullcontext() if worker else suppress(EOFError):  # A person leaves with Ctrl-D.
        done: set[Path] = set()
        while True:
            for one in Round.all_in(folder):
                if one.path not in done:
                    with suppress(LockedError), locked(one.path / LOCK, "Another worker has it."):
                        _work(one, worker)
                        done.add(one.path)
            if not settings.watch:
                break
            time.sleep(PAUSE)
        log.info("Every request has a reply, or someone else is answering it.")
    if worker:
        log.info("Judge: %s.", worker.meter)


def _work(one: Round, worker: Judge | None) -> None:
    requests, answered = one.requests, one.replies()
    waiting = [request for name, request in requests.items() if name not in answered]
    if not waiting:
        return
    wait = inflected(len(waiting), "waits", "wait")
    log.info(f"{one.path}: {len(waiting):,} of {counted(len(requests), 'request')} {wait}.")
    if not worker:
        for request in waiting:
            one.answer(request, rate(request))
        return
    with progress("Judging", len(waiting)) as advance:

        def answer(request: Request, reply: Reply) -> None:
            one.answer(request, reply)
            advance(1)

        worker(waiting, answer)
