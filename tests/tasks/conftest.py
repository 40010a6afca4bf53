import json

import pytest
import yaml

from upweight.commands.prepare import MANIFEST, prepare


class Output(dict):
    """A prepared folder's rows, by file name without .jsonl."""

    def __init__(self, folder):
        for file in folder.rglob("*.jsonl"):
            name = file.relative_to(folder).with_suffix("").as_posix()
            self[name] = [json.loads(line) for line in file.read_bytes().splitlines()]
        self.folder = folder
        self.dropped = yaml.safe_load((folder / MANIFEST).read_text())["dropped"]

    def column(self, split, name="completion"):
        return [row[name] for row in self[split]]


@pytest.fixture
def prepared(tmp_path_factory):
    """Prepare a task from files given as text, bytes, one JSON object or a list of JSON lines."""

    def run(task, files, **options):
        root = tmp_path_factory.mktemp("prepare")
        for name, content in files.items():
            if isinstance(content, list):
                content = "".join(json.dumps(row) + "\n" for row in content)
            elif isinstance(content, dict):
                content = json.dumps(content)
            path = root / "source" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Output(prepare(task, root / "source", root / "out", **options))

    return run
