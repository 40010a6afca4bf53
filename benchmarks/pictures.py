"""Whether real models learn an answer that is only in the image, and lose it with the image.

    python benchmarks/pictures.py [fusion] [vlm]

Each picture is a shape of a random size, place and colour. Its name is a code word for the shape,
which no model can know beforehand, and the question is always the same.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import upweight

CORNERS = {"north": 3, "south": 4, "east": 6, "west": 60}
TRAIN, TEST, EDGE = 64, 60, 224
MODELS: dict[str, dict[str, Any]] = {
    "fusion": {
        "model": "google/flan-t5-small",
        "image_features": "facebook/dinov2-small",
        "steps": 120,
        "lr": 2e-3,
    },
    "vlm": {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "max_image_size": 512,
        "steps": 30,
        "lr": 1e-3,
    },
}


def draw_rows(folder: Path, count: int, seed: int) -> list[dict[str, str]]:
    draw, rows = random.Random(seed), []
    for number in range(count):
        word, path = list(CORNERS)[number % len(CORNERS)], folder / f"{seed}-{number}.png"
        radius = draw.randint(EDGE // 4, EDGE // 3)
        centre = [draw.randint(radius, EDGE - radius) for _ in "xy"]
        colour = tuple(draw.randrange(200) for _ in "rgb")
        image = Image.new("RGB", (EDGE, EDGE), "white")
        ImageDraw.Draw(image).regular_polygon((*centre, radius), CORNERS[word], fill=colour)
        image.save(path)
        rows.append({"prompt": "What is the code word?", "completion": word, "image": str(path)})
    return rows


def write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main(folder: Path, kinds: list[str]) -> None:
    train = write(folder / "train.jsonl", draw_rows(folder, TRAIN, seed=0))
    unseen = draw_rows(folder, TEST, seed=1)
    images = random.Random(0).sample([row["image"] for row in unseen], TEST)
    shuffled = [row | {"image": image} for row, image in zip(unseen, images, strict=True)]
    common = {"max_completion_tokens": 4, "cache_dir": folder / "cache"}
    for kind in kinds:
        options = {"method": "nll", "batch_size": 8, "val": "none", "test": "none"} | MODELS[kind]
        run = upweight.train(data=train, out=folder / kind, **common | options)
        for name, rows in {"true": unseen, "shuffled": shuffled}.items():
            data, out = write(folder / f"{name}.jsonl", rows), folder / f"{kind}-{name}"
            asked = {"model": run, "reward": "exact_match", "reference": "none"}
            summary = upweight.evaluate(data=data, out=out, **common | asked).summary
            figures = "{mean:.0%} ({low:.0%} to {high:.0%})".format(
                **summary["intervals"]["reward"]
            )
            print(f"{kind}, {name} images: {figures}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or list(MODELS))
