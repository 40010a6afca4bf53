import errno
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from upweight.errors import UserError
from upweight.runtime.cache import Cache
from upweight.runtime.files import atomic, created, json_line, require_unused
from upweight.runtime.text import CHUNK, read_text


def test_a_failed_write_leaves_the_old_contents_and_no_scraps(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as scratch:
        scratch.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_is_explained_by_the_name_that_the_user_gave(tmp_path):
    named = pytest.raises(UserError, match=r"disk is full, so \S*/out/page could not")
    with named, created(tmp_path / "out") as folder, atomic(folder / "page"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not any(tmp_path.iterdir())


def test_only_a_killed_writers_scraps_of_the_same_output_are_cleared(tmp_path):
    kept = [f".file.{os.getppid()}.partial", ".other.99999999.partial", ".file.mine.partial"]
    for name in (*kept, ".file.99999999.partial", f".file.{os.getpid()}.partial"):
        (tmp_path / name).mkdir()
    with created(tmp_path / "file") as scratch:
        scratch.write_text("new")
    assert {path.name for path in tmp_path.iterdir()} == {"file", *kept}


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(UserError, match="already exists"), created(path) as scratch:
        scratch.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"


def test_only_a_new_path_or_an_empty_folder_is_unused(tmp_path):
    require_unused(tmp_path)
    (tmp_path / "file").touch()
    require_unused(tmp_path / "new" / "deep")
    for path in (tmp_path, tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(UserError):
            require_unused(path)


def test_a_json_line_holds_any_text():
    text = "é\n\ud83d"
    line = json_line({"text": text}).encode()
    assert line == '{"text": "é\\n\\ud83d"}\n'.encode()
    assert json.loads(line) == {"text": text}


def test_the_cache_computes_only_what_is_missing_failed_or_damaged(tmp_path):
    asked = []

    def fetch(*numbers):
        def double(missing):
            asked.append(missing)
            return [2 * number or None for number in missing]

        return Cache(tmp_path).fetch(numbers, str, double)

    assert fetch(0, 1, 2, 1) == [None, 2, 4, 2]
    with closing(sqlite3.connect(next(tmp_path.iterdir()))) as db, db:
        db.execute("UPDATE entries SET value = ? WHERE key = '2'", [b"5"])
    assert fetch(0, 1, 2, 3) == [None, 2, 4, 6]
    assert asked == [[0, 1, 2], [0, 2, 3]]


def test_a_cache_that_cannot_be_used_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--cache-dir"):
        Cache(tmp_path / "file").fetch([1], str, list)


def test_the_cache_keeps_bytes_beside_json(tmp_path):
    values = {"bytes": b"[1]", "empty": b"", "json": [1]}
    Cache(tmp_path).write(values)
    assert Cache(tmp_path).read(list(values)) == values


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_after_megabytes_of_ascii_is_read(tmp_path, encoding):
    text = "a" * (2 * CHUNK - 1) + "é and ü"
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


def test_a_bom_overrides_a_named_encoding(tmp_path):
    (tmp_path / "file").write_bytes("é\r\n".encode("utf-8-sig"))
    assert read_text(tmp_path / "file", "cp1251") == "é\n"


def test_a_folder_is_kept_until_its_replacement_is_in_place(tmp_path, monkeypatch):
    path, rename = tmp_path / "model", Path.rename
    path.mkdir()
    (path / "weights").write_text("old")

    def failing(source, target):
        if (source / "weights").read_text() == "new":
            raise PermissionError
        return rename(source, target)

    def replace():
        with atomic(path) as scratch:
            scratch.mkdir()
            (scratch / "weights").write_text("new")

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(Path, "rename", failing)
        replace()
    assert [file.read_text() for file in tmp_path.glob("*/*")] == ["old"]
    replace()
    assert [file.read_text() for file in tmp_path.glob("*/*")] == ["new"]


def test_the_working_folder_is_filled_and_not_swapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with created(Path()) as scratch:
        scratch.mkdir()
        (scratch / "file").touch()
    assert Path("file").exists()
