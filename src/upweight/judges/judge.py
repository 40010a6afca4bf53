"""A backend behind a cache and a budget."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from upweight.errors import UserError
from upweight.judges.folder import FolderBackend
from upweight.judges.person import PersonBackend
from upweight.judges.records import FORMAT_VERSION, Backend, Deliver, Reply, Request
from upweight.judges.replies import json_objects
from upweight.runtime.cache import Cache, digest
from upweight.runtime.files import writing
from upweight.runtime.versions import check_version
from upweight.settings.judges import PERSON, JudgeSettings, JudgingCommand, backend_of
from upweight.settings.model import ModelSettings

_COUNTS = ("calls", "tokens", "failed", "reused")


class Meter:
    """Counts a judge's calls and tokens against its budget. A ledger file keeps the counts."""

    def __init__(self, settings: JudgeSettings, ledger: Path | None = None) -> None:
        self._settings = settings
        self._ledger = ledger
        self.counts = Counter(dict.fromkeys(_COUNTS, 0))
        if ledger and ledger.is_file():
            for entry, _, _ in json_objects(ledger.read_text(errors="replace")):
                check_version(entry, FORMAT_VERSION, ledger)
                self.counts.update({name: entry.get(name, 0) for name in _COUNTS})

    def add(self, **counts: int) -> None:
        self.counts.update(counts)
        if self._ledger:
            self._ledger.parent.mkdir(parents=True, exist_ok=True)
            with writing(self._ledger), self._ledger.open("a") as file:
                file.write(json.dumps({"format_version": FORMAT_VERSION, **counts}) + "\n")

    def allows(self, waiting: int) -> bool:
        """Whether one more call may start, while `waiting` others are in flight."""
        calls, tokens = self._settings.judge_max_calls, self._settings.judge_max_tokens
        has_calls = calls is None or self.counts["calls"] + waiting < calls
        return has_calls and (tokens is None or self.counts["tokens"] < tokens)

    def exhausted(self) -> UserError:
        calls = self._settings.judge_max_calls
        unit = "calls" if calls is not None and self.counts["calls"] >= calls else "tokens"
        return UserError(
            f"The judge's budget is spent ({self}). Its replies so far are kept. "
            f"Raise --judge-max-{unit} to go on."
        )

    def __str__(self) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in self.counts.items())


class Judge:
    """Answers requests from the cache if it can, and otherwise from a backend, within a budget."""

    def __init__(self, backend: Backend, cache: Cache, meter: Meter) -> None:
        self.backend = backend
        self.meter = meter
        # Replies cost money, so without a --cache-dir they are kept in the user's cache folder.
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "upweight")
        self._cache = cache if cache.folder else Cache(home)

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
        cached = len(replies)

        def affordable() -> Iterator[Request]:
            for started, request in enumerate(missing):
                if not self.meter.allows(waiting=started - (len(replies) - cached)):
                    return
                yield request

        def deliver(request: Request, reply: Reply) -> None:
            replies[request.id] = reply
            if not reply.failure:
                self._cache.write({keys[request.id]: {"scores": reply.scores, "text": reply.text}})
            self.meter.add(calls=1, tokens=reply.tokens, failed=int(bool(reply.failure)))
            on_reply(request, reply)

        if missing:
            self.backend.ask(affordable(), deliver)
        if len(replies) < len(distinct):
            raise self.meter.exhausted()
        if reused := len(requests) - len(missing):
            self.meter.add(reused=reused)
        return [replies[name] for name in ids]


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
    return LocalBackend(ModelSettings.parse(model), max_tokens, settings.chat_template_kwargs)


def command_judge(address: str, settings: JudgingCommand) -> Judge:
    is_person = address == PERSON
    backend = PersonBackend() if is_person else open_backend(address, settings, settings.device)
    return Judge(backend, Cache(settings.cache_dir), Meter(settings))
