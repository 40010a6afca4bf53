import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import upweight

SOURCE = Path(upweight.__file__).parent
ROOMS = [
    *("__main__", "cli", "__init__", "api", "commands", "planning", "tasks"),
    *("methods", "sources", "training", "sampling", "evaluation", "rewards", "judges"),
    *(
        "models",
        "engine",
        "data",
        "losses",
        "settings",
        "run",
        "trainer_state",
        "runtime",
        "errors",
    ),
]
LEVELS = {room: level for level, room in enumerate(ROOMS)}


def room_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if name.startswith("upweight.") and name != "upweight.__version__":
                room = name.split(".")[1]
                yield "api" if room in upweight.__all__ else room


def test_imports_point_down():
    upward = [
        f"{path.relative_to(SOURCE)} imports {room}"
        for path in SOURCE.rglob("*.py")
        for room in imported_rooms(path)
        if LEVELS[room] < LEVELS[room_of(path)]
    ]
    assert not upward


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("upweight."):
            module = SOURCE.joinpath(*node.module.split(".")[1:])
            files = (module, *(module / alias.name for alias in node.names))
            yield from filter(Path.is_file, (file.with_suffix(".py") for file in files))


@pytest.mark.parametrize("place_of", [Path, lambda file: file.parent], ids=["files", "folders"])
def test_imports_form_no_circle(place_of):
    graph = TopologicalSorter()
    for path in SOURCE.glob("*/**/*.py"):
        others = {place_of(file) for file in imported_files(path) if file.parent != SOURCE}
        graph.add(place_of(path), *others - {place_of(path)})
    assert len(list(graph.static_order())) > 20  # It raises on a circle.


def test_only_the_exported_names_are_offered():
    assert all(callable(getattr(upweight, name)) for name in upweight.__all__)
    with pytest.raises(AttributeError):
        upweight.train_settings  # noqa: B018
