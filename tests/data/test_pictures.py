import base64
import io
import json
import struct
import zlib

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from upweight.commands.inspect import describe
from upweight.data import images
from upweight.data.images import open_picture
from upweight.data.reading import dataset as reading
from upweight.data.reading import pictures
from upweight.data.reading.dataset import read_dataset, stream
from upweight.data.reading.pictures import image_cells
from upweight.data.records import Example, Picture
from upweight.data.splits import Splits, hold_out
from upweight.errors import UserError
from upweight.planning.plan import contents_of
from upweight.planning.splits import overlap_warnings
from upweight.settings.data import ReadSettings

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


FILES = {colour: encoded(Image.new("RGB", (4, 2), colour)) for colour in (RED, BLUE)}
RED_BASE64 = base64.b64encode(FILES[RED]).decode()


def write(folder, *rows):
    (folder / "img").mkdir(parents=True, exist_ok=True)
    for name, colour in {"red": RED, "copy": RED, "blue": BLUE}.items():
        (folder / f"img/{name}.png").write_bytes(FILES[colour])
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def read(path, **flags):
    return read_dataset(path, ReadSettings(**flags)).examples


def colours(example):
    return [open_picture(picture).getpixel((0, 0)) for picture in example.images]


def chat(*parts):
    asked = {"role": "user", "content": [*parts, {"type": "text", "text": "q"}]}
    return [asked, {"role": "assistant", "content": "a"}]


ROWS = [
    ({"image": "img/red.png"}, [RED]),
    ({"Image": "img\\red.png"}, [RED]),
    ({"image": f"data:image/png;base64,{RED_BASE64}"}, [RED]),
    ({"image": RED_BASE64}, [RED]),
    ({"image": {"bytes": None, "path": "img/red.png"}}, [RED]),
    ({"images": ["img/blue.png", "img/red.png"], "image_id": [1, "b"]}, [BLUE, RED]),
    ({"images": "['img/blue.png', 'img/red.png']"}, [BLUE, RED]),
    *(({"image": empty}, []) for empty in (None, "", [], "NaN", {"bytes": None, "path": None})),
    ({"messages": chat({"type": "image", "image": "img/red.png"})}, [RED]),
    ({"messages": chat({"type": "image_url", "image_url": {"url": "img/red.png"}})}, [RED]),
    ({"messages": chat({"type": "image", "text": None}), "images": ["img/blue.png"]}, [BLUE]),
    ({"chosen": chat({"image": "img/red.png"}), "rejected": chat({"image": "img/red.png"})}, [RED]),
]


@pytest.mark.parametrize(("row", "expected"), ROWS)
def test_images_are_read_and_stay_readable_from_another_folder(tmp_path, row, expected):
    text = {} if row.keys() & {"messages", "chosen"} else {"prompt": "q", "completion": "a"}
    [record] = stream(write(tmp_path / "data", text | row), ReadSettings())
    example = record.example
    assert colours(example) == expected
    assert example.prompt in ("q", [{"role": "user", "content": "q"}])
    for copy in (record.row, {"prompt": example.prompt, **image_cells(example.images)}):
        (tmp_path / "out.jsonl").write_text(json.dumps(copy))
        assert read(tmp_path / "out.jsonl")[0].key == example.key


def test_parquet_holds_the_bytes_and_a_folder_is_read_from_its_file(tmp_path):
    rows = [{"prompt": "", "photo": {"bytes": FILES[BLUE], "path": "gone.png"}}]
    rows += [{"prompt": "", "photo": {"bytes": None, "path": "img/red.png"}}]
    write(tmp_path / "data").unlink()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data/train.parquet")
    assert [colours(one) for one in read(tmp_path, image_column="photo")] == [[BLUE], [RED]]


def test_images_keep_their_turns(tmp_path):
    messages = chat() + chat({"type": "image"}, {"type": "image", "path": "img/red.png"})
    [example] = read(write(tmp_path, {"messages": messages, "image": "img/blue.png"}))
    assert colours(example) == [BLUE, RED]
    assert [message.get("image_count") for message in example.prompt] == [None, None, 2]


def test_a_name_may_stand_alone_and_images_may_begin_late(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "SAMPLE_ROWS", 1)
    rows = [{}, {"image_id": 7.0}, {"image_id": "007", "image": "img/red.png"}]
    path = write(tmp_path, *({"prompt": "q"} | row for row in rows))
    none, named, both = read(path)
    assert (none.images, named.images[0].name, both.images[0].name) == ((), "7", "007")
    assert open_picture(named.images[0]) is None
    found = describe(read_dataset(path, ReadSettings())).images
    assert (found.prompts, found.distinct, found.without_a_file) == (2, 2, 1)
    assert [one.images for one in read(path, image_column="none")] == [()]


def test_groups_splits_and_digests_follow_the_contents_of_images(tmp_path):
    rows = [
        {"prompt": "q", "completion": name, "image": f"img/{name}.png"}
        for name in ("red", "blue", "copy")
    ]
    red, blue = examples = read(write(tmp_path / "a", *rows))
    assert (red.gold, blue.gold) == (["red", "copy"], ["blue"])
    assert [len(part) for part in hold_out(examples, 1, seed=0)] == [1, 1]
    assert not overlap_warnings(Splits([red], [blue]))
    assert overlap_warnings(Splits([red], [Example("q", images=red.images)]))

    moved = write(tmp_path / "b", *rows)
    assert contents_of(read(moved)) == contents_of(examples)
    (tmp_path / "b/img/blue.png").write_bytes(encoded(Image.new("RGB", (9, 9))))
    assert contents_of(read(moved)) != contents_of(examples)


def test_a_file_is_read_once(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(pictures, "read_image_file", lambda path: seen.append(path) or FILES[RED])
    path = write(tmp_path, *({"prompt": str(n), "image": "img/red.png"} for n in range(3)))
    assert read(path) == read(path)
    assert seen == [tmp_path / "img/red.png"]


def claiming(side):
    """A small PNG file whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", side, side) + FILES[RED][24:29]
    return FILES[RED][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[RED][33:]


@pytest.mark.parametrize(
    ("cell", "content", "message"),
    [
        ("gone.png", b"", "no image file 'gone.png'"),
        ("img", b"", "no image file"),
        ("x" * 5000, b"", "no image file"),
        ("https://example.invalid/a.png", b"", "never fetched"),
        (5, b"", "expected an image's path"),
        ("data:image/png;base64,A", b"", "not valid Base64"),
        ("bad", b"<html>", "not in one of the formats"),
        ("bad", encoded(Image.new("RGB", (4, 4)), "EPS"), "not in one of the formats"),
        ("bad", encoded(Image.effect_noise((64, 64), 50), "JPEG")[:-400], "is damaged"),
        ("bad", claiming(10_000), "limit of 80,000,000 pixels"),
        ("bad", claiming(1_000_000), "limit of 80,000,000 pixels"),
        ("bad", bytes(10_001), "limit of 10,000 bytes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_image_names_its_cell(tmp_path, monkeypatch, cell, content, message):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 10_000)
    (tmp_path / "bad").write_bytes(content)
    path = write(tmp_path, {"prompt": "p"}, {"prompt": "q", "image": cell})
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2, column 'image': .*{message}"):
        read(path)


def test_a_placeholder_needs_its_image(tmp_path):
    with pytest.raises(UserError, match="line 1, column 'messages': the messages leave room"):
        read(write(tmp_path, {"messages": chat({"type": "image"})}))


def opened(image, kind="PNG", **options):
    return open_picture(Picture("0", content=encoded(image, kind, **options)))


def test_an_image_opens_as_a_viewer_shows_it():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert opened(Image.new("RGB", (4, 2)), "JPEG", exif=exif).size == (2, 4)
    assert opened(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == WHITE
    assert opened(Image.new("P", (1, 1)), "GIF", transparency=0).getpixel((0, 0)) == WHITE
    assert opened(Image.new("I;16", (1, 1), 100 * 257)).getpixel((0, 0)) == (100, 100, 100)
    assert opened(Image.new("F", (1, 1), 0.2), "TIFF").getpixel((0, 0)) == (51, 51, 51)
    assert opened(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF").getpixel((0, 0)) == RED


def test_an_image_that_vanishes_during_a_run_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone.png cannot be read"):
        open_picture(Picture("0", path=str(tmp_path / "gone.png")))
