"""A judge that is somewhere else: requests go out through a folder, and replies come back."""

import json
import logging
import time
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from upweight.errors import UserError
from upweight.judges.handoff import Round
from upweight.judges.records import FORMAT_VERSION, Deliver, Request
from upweight.runtime.cache import digest
from upweight.runtime.files import write_text

USUAL_TIMEOUT = 24 * 3600.0
LONGEST_PAUSE = 2.0

log = logging.getLogger(__name__)


class _Watched(NamedTuple):
    round: Round
    held: dict[str, Request]
    """All its requests."""
    awaited: set[str]


class FolderBackend:
    def __init__(self, folder: Path, timeout: float | None) -> None:
        self._folder = folder
        self._timeout = timeout or USUAL_TIMEOUT
        self._ids: dict[Path, set[str]] = {}

    @cached_property
    def identity(self) -> str:
        """A new folder is a new judge, even where an old one was."""
        mark = self._folder / "judge.json"
        if not mark.exists():
            write_text(mark, json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}))
        return digest(mark.read_bytes())

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        wanted = {request.id: request for request in requests}
        watched = self._post(wanted)
        deadline, pause = time.monotonic() + self._timeout, 0.05
        while True:
            left = 0
            for one in watched.copy():
                replies = one.round.replies(one.held)
                if lacking := one.awaited - replies.keys():  # Until then, a rater may mend a reply.
                    left += len(lacking)
                    continue
                watched.remove(one)
                for name, reply in replies.items():
                    if name in one.awaited:
                        deliver(wanted[name], reply)
            if not watched:
                return
            if time.monotonic() >= deadline:
                raise UserError(
                    f"After {self._timeout:g} seconds, {left} of {len(wanted)} requests in "
                    f"{self._folder} have no reply. Requests and replies are kept. Run "
                    f"`upweight judge {self._folder}`, or raise --judge-timeout, and go on."
                )
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _post(self, wanted: dict[str, Request]) -> list[_Watched]:
        """A request that is out already is not posted again, unless its reply was a failure."""
        watched, new = [], dict(wanted)
        for one in reversed(Round.all_in(self._folder)):
            if one.path not in self._ids:
                self._ids[one.path] = set(one.requests())
            if shared := self._ids[one.path] & new.keys():
                held = one.requests()
                failed = {name for name, reply in one.replies(held).items() if reply.failure}
                if awaited := shared - failed:
                    watched.append(_Watched(one, held, awaited))
                    new = {name: request for name, request in new.items() if name not in awaited}
        if new:
            watched.append(_Watched(Round.post(self._folder, list(new.values())), new, set(new)))
        for one, _, awaited in watched:
            log.info("Waiting for %d replies in %s.", len(awaited), one.path)
        return watched
