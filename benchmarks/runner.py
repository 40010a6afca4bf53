"""Hands tasks to the sides' workers, and keeps their results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rows import BASELINE, OURS
from work import Result, Task

from upweight.runtime.cache import digest
from upweight.runtime.files import write_text

FORMAT_VERSION = 1
_HERE = Path(__file__).resolve().parent
_MODULES = {
    **dict.fromkeys((OURS, BASELINE, "plain"), "ours"),
    **dict.fromkeys(("trl", "liger", "continuous"), "peer_trl"),
    **{side: f"peer_{side}" for side in ("trl_ppo", "generate", "unsloth")},
    "published": "published",
}
PACKAGES = {
    side: _HERE.parent / ".venv-peers" / folder
    for side, folder in (
        *(("liger", "liger"), ("continuous", "liger")),
        *(("trl_ppo", "trl-1.12.0"), ("unsloth", "unsloth")),
    )
}
"""What a side imports in place of, or beside, the packages of the environment."""
_QUIET = dict.fromkeys(
    ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "UNSLOTH_DISABLE_STATISTICS", "TQDM_DISABLE"),
    "1",
)


class Workers:
    """A process for each side, which has imported it and waits for tasks."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._running: dict[str, subprocess.Popen[str]] = {}

    def run(self, task: Task, limit: float = 0, cold: bool = False) -> Result:
        module = _MODULES[task.side]
        began = time.time()
        worker = (None if cold else self._running.get(task.side)) or self._start(task)
        with tempfile.TemporaryDirectory(dir=self._log.parent) as folder:
            Path(folder, "task.json").write_text(json.dumps(asdict(task)))
            print(json.dumps([folder, limit, cold]), file=worker.stdin, flush=True)
            self._await_reply(worker, module)
            result = Result(**json.loads(Path(folder, "result.json").read_text()))
        if not cold:
            self._running[task.side] = worker
            return result
        _stop(worker)
        return replace(result, seconds=result.ended_at - began)

    def close(self) -> None:
        for worker in self._running.values():
            _stop(worker)

    def _start(self, task: Task) -> subprocess.Popen[str]:
        module, environment = _MODULES[task.side], os.environ | _QUIET
        if own := Path(task.checkout, "src") if task.checkout else PACKAGES.get(task.side):
            paths = filter(None, (str(own), environment.get("PYTHONPATH")))
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        with self._log.open("a") as log:
            worker = subprocess.Popen(
                [sys.executable, _HERE / "worker.py", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            )
        self._await_reply(worker, module)
        return worker

    def _await_reply(self, worker: subprocess.Popen[str], module: str) -> None:
        if not worker.stdout.readline():
            sys.exit(f"{module}.py stopped: see {self._log}. `make peers` installs the peers.")


def _stop(worker: subprocess.Popen[str]) -> None:
    worker.terminate()
    worker.wait()


class Store:
    """A line for each run, keyed on its whole task and the machine."""

    def __init__(self, path: Path, machine: str) -> None:
        self._path, self._machine = path, machine
        self._lines: list[dict[str, Any]] = []
        for line in path.read_text().splitlines() if path.exists() else []:
            with suppress(ValueError):  # An interruption can cut a line short.
                self._lines.append(json.loads(line))
        self._rewrite()

    def results(self, task: Task) -> list[Result]:
        return [Result(**line["result"]) for line in self._under(asdict(task))]

    def add(self, row: str, task: Task, result: Result) -> None:
        about = {"row": row, "side": task.side, "mode": task.mode, "settings": task.settings}
        self._append(asdict(task), about | {"result": asdict(result)})

    def rate(self, dtype: str) -> float | None:
        """The best ever measured, which is the hardest to reach a share of."""
        return max((line["rate"] for line in self._under(dtype)), default=None)

    def add_rate(self, dtype: str, rate: float) -> None:
        self._append(dtype, {"dtype": dtype, "rate": rate})

    def forget(self, rows: Collection[str], sides: Collection[str]) -> None:
        self._lines = [
            line for line in self._lines if line.get("row") not in rows or line["side"] not in sides
        ]
        self._rewrite()

    def _key(self, subject: object) -> str:
        return digest(FORMAT_VERSION, self._machine, json.dumps(subject, sort_keys=True))

    def _under(self, subject: object) -> Iterable[dict[str, Any]]:
        key = self._key(subject)
        return (line for line in self._lines if line["key"] == key)

    def _append(self, subject: object, facts: dict[str, Any]) -> None:
        self._lines.append({"format_version": FORMAT_VERSION, "key": self._key(subject)} | facts)
        with self._path.open("a") as file:
            print(json.dumps(self._lines[-1]), file=file)

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in self._lines))
