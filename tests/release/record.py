"""Record fixtures/ by running the release. From the repository's root:

    git worktree add ../release 3a809ac
    PYTHONPATH=../release/src:tests OMP_NUM_THREADS=1 .venv/bin/python -m release.record

Only this file may reach into upweight's modules, since it never runs on any later code.
"""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from release import inputs, runs, stored

import upweight

RELEASE = "3a809ac"


def main():
    source = Path(upweight.__file__).parent
    subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=source, check=True)
    stored.FIXTURES.mkdir(exist_ok=True)
    with workplace() as work:
        inputs.write(Path("inputs"))
        save("runs", {name: record_run(name) for name in runs.RUNS})
        stored.pack(work)


@contextmanager
def workplace():
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "work").resolve()
        work.mkdir()
        with chdir(work), patch.dict(os.environ, XDG_CACHE_HOME=str(work.parent / "cache")):
            yield work


def save(name, values):
    """One line for each part of each case, which keeps the file short and its changes legible."""
    cases = [
        f"{json.dumps(case)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in parts.items())
        + "\n}"
        for case, parts in stored.portable(values).items()
    ]
    (stored.FIXTURES / f"{name}.json").write_text("{\n" + ",\n".join(cases) + "\n}\n")


def record_run(name):
    if name not in runs.STORED:
        return runs.outcome(runs.train(name, f"../{name}"))
    with interrupted(f"half/{name}"):
        runs.train(name, f"half/{name}")
    return runs.outcome(runs.train(name, f"finished/{name}"))


@contextmanager
def interrupted(folder):
    """Press Ctrl-C during one update of the run in `folder`."""
    from upweight.training.loop import Loop

    apply = Loop._apply

    def apply_and_signal(loop, update):
        is_chosen = Path(loop._settings.out).absolute() == Path(folder).absolute()
        if is_chosen and loop.standing.step + 1 == runs.STOPPED_AFTER:
            signal.raise_signal(signal.SIGINT)
        return apply(loop, update)

    try:
        with patch.object(Loop, "_apply", apply_and_signal):
            yield
    except KeyboardInterrupt:
        return
    raise AssertionError(f"{folder} ran to its end")


if __name__ == "__main__":
    main()
