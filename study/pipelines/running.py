"""One seed of one pipeline: its data, its stages and its baselines."""

from pathlib import Path
from threading import Thread
from typing import Any

import upweight
from study.pipelines import shapes
from upweight.commands.prepare import prepare
from upweight.planning.recipes import load_recipe
from upweight.runtime.files import write_text
from upweight.settings.yaml_files import as_yaml


def _recipe(name: str) -> dict[str, Any]:
    """A stage that says `like: NAME` has that stage's settings, but for its own."""
    recipe = load_recipe(Path(__file__).with_name(f"{name}.yaml"))
    stages: dict[str, dict[str, Any]] = {}
    for stage in recipe["stages"]:
        usual = stages[stage.pop("like")] | {"repeat": False} if "like" in stage else {}
        stages[stage["name"]] = usual | stage
    return recipe | {"stages": list(stages.values())}


def run(name: str, source: Path | None, out: Path, seed: int) -> Path:
    folder, data = out / name / f"seed-{seed}", out / name / f"data-{seed}"
    changes = {}
    if name == "shapes":
        if not data.exists():
            shapes.write_problems(data, seed)
        desk = out / name / f"teacher-{seed}"
        Thread(target=shapes.teach, args=[desk], daemon=True).start()
        changes["corrections.teacher"] = f"folder:{desk}"
    elif name == "scienceqa":
        data = Path(str(source))
    elif not data.exists():
        prepare(name, str(source), data, seed=seed)
    write_text(recipe := folder.with_suffix(".yaml"), as_yaml(_recipe(name)))
    upweight.train(recipe, set=changes, data=str(data), out=folder, seed=seed)
    return folder
