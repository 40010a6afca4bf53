"""The recorded files: packing and unpacking them, and holding today's results to them."""

import io
import json
import math
import tarfile
from functools import cache
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
ARCHIVE = FIXTURES / "stored.tar.xz"
PLACEHOLDER = "@WORK@"
"""Stands for the working folder, whose absolute path the release writes into what it stores."""
TOLERANCE = 1e-4
"""Absolute and relative. Other CPU kernels round fp32 differently."""

_BINARY = (".safetensors", ".sqlite")
_FREE = {
    *("seconds", "versions", "format_version"),
    *("verdict", "warnings", "notes", "note", "gain_reason", "mapping"),
}
"""Timings, versions and prose. Their keys must stay, but not their values."""


def pack(work):
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(path for path in work.rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix not in _BINARY:
                content = content.replace(bytes(work), PLACEHOLDER.encode())
            for place in (work.parent, Path.home(), FIXTURES.parent):
                assert bytes(place) + b"/" not in content, f"{path} names {place}"
            entry = tarfile.TarInfo(path.relative_to(work).as_posix())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def unpack(*folders):
    """Into the current folder: the inputs, and these files or folders."""
    for folder in map(Path, ("inputs", *folders)):
        chosen = {path: data for path, data in _archived().items() if path.is_relative_to(folder)}
        assert chosen, f"{folder} was not recorded"
        for path, content in chosen.items():
            if path.suffix not in _BINARY:
                content = content.replace(PLACEHOLDER.encode(), bytes(Path.cwd()))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


@cache
def _archived():
    with tarfile.open(ARCHIVE) as archive:
        return {Path(entry.name): archive.extractfile(entry).read() for entry in archive}


@cache
def recorded(name):
    return json.loads((FIXTURES / f"{name}.json").read_bytes())


def portable(value):
    """As JSON would hold it, and without the working folder's path."""
    return json.loads(json.dumps(value, default=str).replace(str(Path.cwd()), PLACEHOLDER))


def differences(now, then, where=""):
    """Where `now` fails to hold `then`. A mapping may gain keys, and a number may round."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then:
            if key not in now:
                yield f"{where}.{key} is gone"
            elif key not in _FREE:
                yield from differences(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        for index, pair in enumerate(zip(now, then, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif not _same(now, then, exact=".settings" in where or where.endswith(".lr")):
        yield f"{where} was {then!r:.200}, and is now {now!r:.200}"


def _same(now, then, exact):
    """Settings and learning rates are `exact`, since many lie below the tolerance."""
    if isinstance(then, float) and isinstance(now, int | float):
        room = {"abs_tol": 0} if exact else {"rel_tol": TOLERANCE, "abs_tol": TOLERANCE}
        return math.isclose(now, then, **room) or (math.isnan(now) and math.isnan(then))
    return now == then


def assert_kept(now, then):
    found = list(differences(portable(now), portable(then)))
    assert not found, "\n".join([f"{len(found)} differences from the release:", *found[:20]])
