"""Questions about drawn shapes, in ScienceQA's layout. A program can check every sentence."""

import json
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

import upweight
from upweight.judges.handoff import Round
from upweight.judges.records import Reply

CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
BACKGROUNDS = ("white", "black", "gray")
SIZES = {"train": 512, "val": 32, "test": 200}
EDGE = 224


class Scene(NamedTuple):
    shape: str
    colour: str
    background: str

    @property
    def name(self) -> str:
        return f"{self.colour} {self.shape} on {self.background}"

    @property
    def solution(self) -> str:
        return "It is a {}. It is painted {}. It lies on {} paper.".format(*self)

    def picture(self, draw: random.Random) -> Image.Image:
        radius = draw.randint(EDGE // 5, EDGE // 3)
        circle = draw.randint(radius, EDGE - radius), draw.randint(radius, EDGE - radius), radius
        image, turn = Image.new("RGB", (EDGE, EDGE), self.background), draw.randrange(360)
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[self.shape], turn, fill=self.colour)
        return image


def options(draw: random.Random) -> list[Scene]:
    """Each shape, colour and background is in two of the four, so the text gives nothing away."""
    shapes, colours, backs = (draw.sample([*kind], 2) for kind in (CORNERS, COLOURS, BACKGROUNDS))
    scenes = [Scene(shapes[i], colours[j], backs[i ^ j]) for i in (0, 1) for j in (0, 1)]
    return draw.sample(scenes, len(scenes))


def write_problems(folder: Path, seed: int) -> None:
    draw, problems = random.Random(seed), dict[str, dict[str, Any]]()
    for split in (split for split, count in SIZES.items() for _ in range(count)):
        scenes, answer, pid = options(draw), draw.randrange(4), str(len(problems))
        (place := folder / "images" / split / pid).mkdir(parents=True, exist_ok=True)
        scenes[answer].picture(draw).save(place / "image.png")
        problems[pid] = {
            "question": "What does the picture show?",
            "choices": [scene.name for scene in scenes],
            "answer": answer,
            "solution": scenes[answer].solution,
            **{"image": "image.png", "split": split, "hint": "", "lecture": ""},
            **{"subject": "shapes", "grade": "grade1"},
        }
    (folder / "problems.json").write_text(json.dumps(problems))


def teach(folder: Path) -> None:
    """Answer a hand-off folder for ever, as a teacher that makes no mistake."""
    while True:
        for one in Round.all_in(folder):
            for name in one.requests.keys() - one.replies().keys():
                one.answer(request := one.requests[name], Reply(text=request.reference[0]))
        time.sleep(1)


def right_share(rationale: str, solution: str) -> float:
    """A sentence that is repeated, or missing, counts as wrong."""
    texts = (text.strip().removeprefix("Solution:") for text in (rationale, solution))
    written, true = map(upweight.split_sentences, texts)
    return len(set(written) & set(true)) / max(len(written), len(true))
