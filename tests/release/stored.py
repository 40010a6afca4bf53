"""The archives of what each release stored, and what a stored model computes."""

import io
import json
import tarfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import upweight

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ("3a809ac", "8fc4428")
CPU = {"device": "cpu", "dtype": "float32"}
PLACEHOLDER = b"@WORK@"
"""Stands for the working folder, whose absolute path a release writes into what it stores."""

_BINARY = (".safetensors", ".sqlite")
_GROUPS = [([11, 12, 14], [[3, 6, 10, 0], [5]]), ([13], [[7, 4, 0]])]


def pack(work, release):
    with tarfile.open(FIXTURES / f"{release}.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(path for path in work.rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix not in _BINARY:
                content = content.replace(bytes(work), PLACEHOLDER)
            for place in (work.parent, Path.home(), FIXTURES.parent):
                assert bytes(place) + b"/" not in content, f"{path} names {place}"
            entry = tarfile.TarInfo(path.relative_to(work).as_posix())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def unpack(release, *folders):
    """Into the current folder: the inputs, and these files or folders."""
    for folder in map(Path, ("inputs", *folders)):
        chosen = {p: data for p, data in archived(release).items() if p.is_relative_to(folder)}
        assert chosen, f"{folder} was not recorded"
        for path, content in chosen.items():
            if path.suffix not in _BINARY:
                content = content.replace(PLACEHOLDER, bytes(Path.cwd()))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


@cache
def archived(release):
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
        return {Path(entry.name): archive.extractfile(entry).read() for entry in archive}


def outputs_of(model):
    """A policy's log-probs of some tokens, or a reward model's logits for some answers."""
    if "reward_model" not in str(model) and "regression" not in str(model):
        rows = upweight.load_policy(model, **CPU).logprobs(_GROUPS)
        return [value for row in rows for value in row.tolist()]
    with TemporaryDirectory() as folder:
        given = {"reward": f"hf:{model},output=logit", "out": f"{folder}/s.jsonl", "device": "cpu"}
        lines = upweight.score("inputs/val.jsonl", **given).read_bytes().splitlines()
    return [json.loads(line)["reward"] for line in lines]


def runs_in(kind):
    """Each release's run folders of one kind, such as finished/dpo."""
    configs = ((release, path) for release in RELEASES for path in archived(release))
    return [(release, str(path.parent)) for release, path in configs if _is_run(path, kind)]


def _is_run(path, kind):
    return path.parts[0] == kind and path.parts[2:] == ("config.yaml",)


def recorded(release, name):
    return json.loads(archived(release)[Path(f"{name}.json")])
