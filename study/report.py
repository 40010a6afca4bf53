"""The study's tables, as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from study import design
from study.curves import Curve, final_gain, final_lead, lead_at_equal_kl, shared_kl
from study.plot import draw
from study.stages import Curves
from upweight.evaluation.intervals import Interval
from upweight.runtime.files import write_text

_ONLINE = (design.ONLINE_DEFAULT, "rounds")


def write_report(curves: Curves, folder: Path) -> None:
    tables = []
    for default, is_online in ((design.DEFAULT, False), (design.ONLINE_DEFAULT, True)):
        leads = [f"`{default}` gains more by: at the end", "At equal KL", "As a ratio"]
        rows = [
            row
            for task, found in curves.items()
            if default in found
            for row in _rows(
                task, default, {k: v for k, v in found.items() if (k in _ONLINE) == is_online}
            )
        ]
        tables.append(_table(["Task", "Method", "Gain at the end", "KL", *leads], rows))
    write_text(folder / "study.md", "\n\n".join(tables) + "\n")
    draw(curves, folder / "study.png")
    print(f"Wrote {folder / 'study.md'} and {folder / 'study.png'}.")


def _rows(task: str, default: str, curves: Mapping[str, Curve]) -> Iterator[list[str]]:
    ours = curves[default]
    for name, curve in curves.items():
        own = [f"`{name}`", _interval(final_gain(curve)), f"{curve.points[0][-1]:.1f}"]
        if name == default:
            yield [task, *own, "", "", ""]
            continue
        theirs = curve.mean_gain(kl := shared_kl(ours, curve))
        ratio = f"{ours.mean_gain(kl) / theirs:.2f}" if theirs > 0 else ""
        leads = final_lead(ours, curve), lead_at_equal_kl(ours, curve)
        yield ["", *own, *map(_interval, leads), ratio]


def _interval(found: Interval) -> str:
    return f"{found.mean:+.3f} ({found.low:.3f} to {found.high:.3f})"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
