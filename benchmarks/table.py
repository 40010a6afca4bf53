"""The figures, as Markdown."""
# ruff: noqa: RUF001

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, median

import inputs
import torch
from bench import Figures
from rows import PEERS, ROWS
from work import ONLINE, Task

Rate = Callable[[str], float | None]
_LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}
_UNKNOWN = "not run"


def report(rows: Mapping[str, Sequence[Figures]], rate: Rate) -> str:
    paired = {name: sides for name, sides in rows.items() if len(sides) == 2}
    warm = {name: sides for name, sides in paired.items() if not ROWS[name].cold}
    alone = {name: sides[0] for name, sides in rows.items() if len(sides) == 1 and sides[0].runs}
    won = {name: peer.task.settings for name, (peer, _) in warm.items() if not peer.task.checkout}
    uncounted = {s.count.note for sides in warm.values() for s in sides if s.count and s.count.note}
    parts = [
        _table(
            "Work | Peer | Peer's time | upweight's | Times faster | Peer's memory | upweight's",
            (_times(name, *sides) for name, sides in paired.items()),
        ),
        _table(
            "Work | Peer's GFLOP | upweight's | Peer's share of the matmul rate | upweight's | "
            "Peer's losses | upweight's",
            (_flops(name, sides, rate) for name, sides in warm.items() if sides[1].count),
        ),
        _table(
            "Work | Time | Peak memory | Losses",
            (_own(name, side) for name, side in alone.items() if ROWS[name].peer),
        ),
        _table(
            "Vocabulary | Peak memory | Without the model's weights",
            (_memory(name, side) for name, side in alone.items() if ROWS[name].vocabulary),
        ),
        _table(
            "Tokens in an update | Time | Tokens a second",
            (_growth(side) for name, side in alone.items() if name.startswith("tokens_")),
        ),
        f"The peers' settings: `--settings '{json.dumps(won)}'`" if won else "",
        f"These operators' FLOPs are missing: {', '.join(uncounted)}." if uncounted else "",
    ]
    return "\n\n".join(filter(None, parts))


def disagreement(name: str, sides: Sequence[Figures]) -> str | None:
    """Why the two sides cannot be said to have done the same work."""
    if len(sides) < 2 or not all(side.runs for side in sides):
        return None
    task, (theirs, ours) = sides[1].task, (side.runs[-1] for side in sides)
    if theirs.trained_weights != ours.trained_weights:
        return f"{name}: {theirs.trained_weights} weights trained against {ours.trained_weights}."
    pairs = zip(theirs.losses, ours.losses, strict=True)
    agree = all(math.isclose(*pair, rel_tol=_LOSS_TOLERANCE[task.dtype]) for pair in pairs)
    if agree or task.method in ONLINE:
        return None
    return f"{name}: the losses differ, {theirs.losses} against {ours.losses}."


def _table(header: str, rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    rule = "|---" * (header.count("|") + 1) + "|"
    return "\n".join([f"| {header} |", rule, *lines]) if lines else ""


def _times(name: str, peer: Figures, ours: Figures) -> list[str]:
    return [
        _work(name, ours.task),
        PEERS[peer.task.side],
        *map(_spread, (peer, ours)),
        f"{_seconds(peer) / _seconds(ours):.1f}" if peer.runs and ours.runs else _UNKNOWN,
        *map(_gigabytes, (peer, ours)),
    ]


def _own(name: str, side: Figures) -> list[str]:
    return [_work(name, side.task), _spread(side), _gigabytes(side), _losses(side)]


def _flops(name: str, sides: Sequence[Figures], rate: Rate) -> list[str]:
    def share(side: Figures) -> str:
        if not (side.count and side.runs and (limit := rate(side.task.dtype))):
            return _UNKNOWN
        return f"{side.count.flops / _seconds(side) / limit:.0%}"

    counts = (f"{side.count.flops / 1e9:,.0f}" if side.count else _UNKNOWN for side in sides)
    return [ROWS[name].title, *counts, *map(share, sides), *map(_losses, sides)]


def _memory(name: str, side: Figures) -> list[str]:
    weights = inputs.weight_count(side.task.model) * getattr(torch, side.task.dtype).itemsize
    sizes = _peak(side), _peak(side) - weights
    return [f"{ROWS[name].vocabulary:,}", *(f"{size / 1e9:.2f} GB" for size in sizes)]


def _growth(side: Figures) -> list[str]:
    tokens = sum(pair.tokens for pair in side.task.pairs)
    return [f"{tokens:,}", _spread(side), f"{tokens / _seconds(side):,.0f}"]


def _work(name: str, task: Task) -> str:
    return f"{ROWS[name].title}: {_amount(task)}"


def _amount(task: Task) -> str:
    if task.method in ONLINE:
        length = fmean(len(pair.prompt_ids) for pair in task.pairs)
        answers = f"{task.samples} × {task.lengths.sampled:,}"
        return f"{task.batch} prompts of {length:,.0f} tokens × {answers}"
    timed = task.pairs[task.warmup * task.batch :]
    tokens = sum(pair.tokens for pair in timed)
    if task.method == "dpo":
        tokens += sum(len(pair.rejected_ids) for pair in timed)
    return f"{task.updates - task.warmup} × {task.batch} examples, {tokens:,} tokens"


def _losses(side: Figures) -> str:
    if side.task.method in ONLINE:
        return "own samples"
    return ", ".join(f"{loss:.5g}" for loss in side.runs[-1].losses) if side.runs else _UNKNOWN


def _gigabytes(side: Figures) -> str:
    return f"{_peak(side) / 1e9:.2f} GB" if side.runs else _UNKNOWN


def _spread(side: Figures) -> str:
    if not (times := [run.seconds for run in side.runs]):
        return _UNKNOWN
    spread = f"{min(times):.1f} to {max(times):.1f}" if len(times) > 1 else "one run"
    return f"{median(times):.1f} s ({spread}{', two runs' * (len(times) == 2)})"


def _seconds(side: Figures) -> float:
    return median(run.seconds for run in side.runs)


def _peak(side: Figures) -> float:
    return median(run.peak_bytes for run in side.runs)
