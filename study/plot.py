"""Each method's curve of gain against KL, in a panel for each task."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from study import design
from study.stages import Curves


def draw(curves: Curves, path: Path) -> None:
    names = list(dict.fromkeys(name for found in curves.values() for name in found))
    figure = Figure(figsize=(4.2 * len(curves), 4.4), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (task, found) in zip(panels, curves.items(), strict=True):
        for name, curve in found.items():
            kls, gains = curve.points
            is_default = name == design.DEFAULT
            color = "black" if is_default else f"C{names.index(name) - 1}"
            style = {"color": color, "linewidth": 2.2 if is_default else 1, "markersize": 4}
            axes.plot([0, *kls.clip(min=0)], [0, *gains], marker="o", label=name, **style)
        axes.set_xscale("function", functions=(lambda kl: np.sqrt(kl.clip(min=0)), np.square))
        axes.set(title=task, xlabel="KL from the starting model, in nats", ylabel="Reward gained")
        axes.set_xlim(left=0)
        axes.set_xticks(np.arange(int(np.sqrt(axes.get_xlim()[1])) + 1) ** 2)
        axes.spines[["top", "right"]].set_visible(False)
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)
