"""A backend behind a cache and a budget."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from upweight.judges.folder import FolderBackend
from upweight.judges.meter import Meter
from upweight.judges.person import PersonJudge
from upweight.judges.records import Backend, Deliver, Reply, Request
from upweight.runtime.cache import Cache, digest
from upweight.settings.judges import PERSON, JudgeSettings, JudgingCommand, backend_of
from upweight.settings.model import ModelSettings
from upweight.settings.prompts import TemplateSettings


class Judge:
    """Answers requests from the cache if it can, and otherwise from a backend, within a budget."""

    def __init__(self, backend: Backend, cache: Cache, meter: Meter) -> None:
        self.backend = backend
        self.meter = meter
        self._cache = cache

    def __call__(
        self, requests: Sequence[Request], on_reply: Deliver = lambda request, reply: None
    ) -> list[Reply]:
        """One reply for each request. Equal requests share a call, and cached ones need none."""
        ids = [request.id for request in requests]
        distinct = dict(zip(ids, requests, strict=True))
        keys = {name: digest(self.backend.identity, name) for name in distinct}
        stored = self._cache.read(list(keys.values()))
        replies = {name: Reply(**stored[key]) for name, key in keys.items() if key in stored}
        for name, reply in replies.items():
            on_reply(distinct[name], reply)
        missing = [request for name, request in distinct.items() if name not in replies]
        known = len(replies)

        def deliver(request: Request, reply: Reply) -> None:
            replies[request.id] = reply
            if not reply.failure:
                self._cache.write({keys[request.id]: {"scores": reply.scores, "text": reply.text}})
            self.meter.add(calls=1, tokens=reply.tokens, failed=int(bool(reply.failure)))
            on_reply(request, reply)

        if missing:
            self.backend.ask(self._affordable(missing, lambda: len(replies) - known), deliver)
        if len(replies) < len(distinct):
            raise self.meter.spent()
        if reused := len(requests) - len(missing):
            self.meter.add(reused=reused)
        return [replies[name] for name in ids]

    def _affordable(self, missing: list[Request], answered: Callable[[], int]) -> Iterator[Request]:
        for drawn, request in enumerate(missing):
            if not self.meter.allows(waiting=drawn - answered()):
                return
            yield request


def open_backend(
    address: str,
    settings: JudgeSettings,
    device: str,
    dtype: str = "float32",
    max_tokens: int | None = None,
) -> Backend:
    """Each backend's library is imported only if it is used."""
    kind, place = backend_of(address)
    if kind == "folder":
        return FolderBackend(Path(place).expanduser(), settings.judge_timeout)
    if kind == "http":
        from upweight.judges.server import ServerBackend

        return ServerBackend(place, settings)
    from upweight.judges.local import LocalBackend

    model = {"model": place, "device": device, "dtype": dtype, "parallel": "ddp"}  # never sharded
    return LocalBackend(ModelSettings.parse(model), max_tokens, settings.part(TemplateSettings))


def command_judge(address: str, settings: JudgingCommand) -> Judge:
    backend = (
        PersonJudge() if address == PERSON else open_backend(address, settings, settings.device)
    )
    return Judge(backend, persistent(Cache(settings.cache_dir)), Meter(settings))


def persistent(cache: Cache) -> Cache:
    """Replies cost money, so without a --cache-dir they are kept in the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "upweight")
    return cache if cache.keeps else Cache(home)
