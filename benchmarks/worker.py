"""Serves one side: imports it once, then runs each task in a process of its own.

Run as `worker.py MODULE`. A line of input holds a folder with a `task.json`, a limit in seconds
(0 for none), and whether to run in this very process. A line of output says that the folder's
`result.json` is there.
"""

import json
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import flops
import torch
from meter import ON_GPU, Meter
from work import Lengths, Pair, Result, Task

Side = Callable[[Task, Meter, Path], None]


def serve(module: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Trainers print.
    side = import_module(module)
    # A fork saves the imports, but CUDA and macOS do not survive one.
    context = multiprocessing.get_context("spawn" if ON_GPU or sys.platform != "linux" else "fork")
    replies.write("ready\n")
    for line in sys.stdin:
        folder, limit, is_cold = json.loads(line)
        if is_cold:
            _run(side.run, Path(folder), limit)
        else:
            process = context.Process(target=_run, args=(side.run, Path(folder), limit))
            process.start()
            process.join()
            if process.exitcode:
                is_slow = process.exitcode == -signal.SIGALRM
                error = "slower" if is_slow else f"The run ended with status {process.exitcode}."
                _store(Result(error=error), Path(folder))
        replies.write("done\n")


def _run(side: Side, folder: Path, limit: float) -> None:
    fields = json.loads((folder / "task.json").read_text())
    pairs, lengths = [Pair(**pair) for pair in fields["pairs"]], Lengths(*fields["lengths"])
    task = Task(**fields | {"pairs": pairs, "lengths": lengths})
    try:
        _store(_measure(side, task, folder, limit), folder)
    except Exception as error:
        loses = task.mode == "search" and isinstance(error, torch.OutOfMemoryError)
        _store(Result(error="slower" if loses else traceback.format_exc()), folder)


def _measure(side: Side, task: Task, folder: Path, limit: float) -> Result:
    def measured(on_start: Callable[[], object]) -> Result:
        meter = Meter(task, on_start)
        return meter.measure(partial(side, task, meter, folder))

    if task.mode == "count":
        with flops.counting() as tally:
            measured(lambda: None)
        return Result(flops=tally.flops, note=", ".join(sorted(tally.uncounted)))
    if task.mode in ("operators", "shapes"):
        profiler = torch.profiler.profile(record_shapes=task.mode == "shapes")
        result = measured(profiler.start)
        profiler.stop()
        table = profiler.key_averages(group_by_input_shape=profiler.record_shapes).table(
            sort_by="self_device_time_total" if ON_GPU else "self_cpu_time_total", row_limit=40
        )
        return replace(result, note=table)
    result = measured(lambda: signal.setitimer(signal.ITIMER_REAL, limit))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return result


def _store(result: Result, folder: Path) -> None:
    (folder / "result.json").write_text(json.dumps(asdict(result)))


if __name__ == "__main__":
    serve(sys.argv[1])
