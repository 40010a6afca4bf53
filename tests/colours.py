"""Pictures of one colour, with a question that is the same for all. Only the image tells."""

import random

import tiny
import toy

COLOURS = {"good": (220, 30, 30), "bad": (30, 220, 30), "fun": (30, 30, 220), "dull": (220,) * 3}


def rows(folder, count, seed=0):
    draws, made = random.Random(seed), []
    for number in range(count):
        word = list(COLOURS)[number % len(COLOURS)]
        shade = tuple(channel + draws.randint(-30, 30) for channel in COLOURS[word])
        picture = tiny.picture(folder / f"{seed}-{number}.png", shade)
        made.append({"prompt": "the film is", "completion": word, "image": picture.path})
    return made


def shuffled(rows):
    images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    return [row | {"image": image} for row, image in zip(rows, images, strict=True)]


def logs(folder, count):
    """Each picture with its right answer and a wrong one."""
    right = [row | {"reward": 1} for row in rows(folder, count)]
    wrong = [row | {"completion": "no", "reward": 0} for row in right]
    return toy.write(folder / "logs.jsonl", right + wrong)
