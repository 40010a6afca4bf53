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
COLOURS = ("red", "green", "blue", "yellow", "purple")
BACKGROUNDS = ("white", "black", "gray")
QUESTIONS = {
    "What is the shape?": (*CORNERS,),
    "What colour is the shape?": COLOURS,
    "What colour is the paper?": BACKGROUNDS,
}
"""One for each field of a scene, with its options."""
SIZES = {"train": 512, "val": 32, "test": 200}
EDGE = 224


class Scene(NamedTuple):
    shape: str
    colour: str
    background: str

    @property
    def solution(self) -> str:
        return "It is a {}. It is painted {}. It lies on {} paper.".format(*self)

    def picture(self, draw: random.Random) -> Image.Image:
        radius = draw.randint(EDGE // 5, EDGE // 3)
        circle = draw.randint(radius, EDGE - radius), draw.randint(radius, EDGE - radius), radius
        image, turn = Image.new("RGB", (EDGE, EDGE), self.background), draw.randrange(360)
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[self.shape], turn, fill=self.colour)
        return image


def write_problems(folder: Path, seed: int) -> None:
    draw, problems = random.Random(seed), dict[str, dict[str, Any]]()
    for split in (split for split, count in SIZES.items() for _ in range(count)):
        scene, pid = Scene(*map(draw.choice, QUESTIONS.values())), str(len(problems))
        (question, options), truth = draw.choice([*zip(QUESTIONS.items(), scene, strict=True)])
        (place := folder / "images" / split / pid).mkdir(parents=True, exist_ok=True)
        scene.picture(draw).save(place / "image.png")
        problems[pid] = {
            "question": question,
            "choices": options,
            "answer": options.index(truth),
            "solution": scene.solution,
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
