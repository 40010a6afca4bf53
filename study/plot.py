"""Reward against KL: the screen above, the finalists below."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from study import design
from study.estimates import Pooled, pooled
from study.trials import Trial

_MARKERS = "osD^v"


def draw(
    screened: Mapping[str, Mapping[str, Sequence[Trial]]],
    final: Mapping[str, Mapping[str, Pooled]],
    path: Path,
) -> None:
    names = list(dict.fromkeys(name for by_entry in screened.values() for name in by_entry))
    styles = {name: _style(name, place) for place, name in enumerate(names)}
    figure = Figure(figsize=(4.2 * len(screened), 8.2), layout="constrained")
    columns = figure.subplots(2, len(screened), squeeze=False).T
    for variant, (above, below) in zip(screened, columns, strict=True):
        for name, trials in screened[variant].items():
            found = [pooled([trial], "val") for trial in trials]
            kls, gains = [one.kl.mean for one in found], [one.gain.mean for one in found]
            above.plot(kls, gains, linewidth=0.8, label=name, **styles[name])
        for name, one in final[variant].items():
            gain, kl = one.gain, one.kl
            below.errorbar(
                kl.mean,
                gain.mean,
                yerr=[[gain.mean - gain.low], [gain.high - gain.mean]],
                xerr=[[kl.mean - kl.low], [kl.high - kl.mean]],
                linewidth=1,
                **styles[name],
            )
        _label(above, f"{variant}: screen, at each learning rate")
        _label(below, f"{variant}: test, with 95% intervals")
    handles = columns[0][0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(path, dpi=110)


def _style(name: str, place: int) -> dict[str, object]:
    if name == design.DEFAULT:
        return {"color": "black", "marker": "*", "markersize": 13, "zorder": 3}
    return {"color": colormaps["tab10"](place % 10), "marker": _MARKERS[place // 3 % len(_MARKERS)]}


def _label(axes: Axes, title: str) -> None:
    axes.set(xscale="log", xlabel="KL from the starting model, in nats", ylabel="Reward gained")
    axes.set_title(title, fontsize=10)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axhline(0, color="gray", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
