"""distilgpt2 learns to praise: sample, score, train, and judge on unseen prompts."""

import json
import logging
from itertools import product
from pathlib import Path

from upweight.commands.demos.ending import show_ending
from upweight.commands.generate import generate
from upweight.commands.score import score
from upweight.commands.train import train
from upweight.planning.request import Request
from upweight.run import Run
from upweight.runtime.files import require_unused, write_text
from upweight.settings.commands import GenerateSettings
from upweight.settings.rewards import ScoreSettings

MODEL = "distilbert/distilgpt2"
REWARD = "sentiment"

_OPENINGS = (
    "The {} was",
    "I thought the {} was",
    "Honestly, the {} is",
    "All in all, the {} felt",
    "After a week with the {}, I",
    "What struck me about the {} was",
    "We tried the {} yesterday, and it",
    "If you ask me, the {}",
)
# No subject appears in two splits, so the verdict is on things that training never saw.
_SUBJECTS = {
    "train": "film novel album concert hotel restaurant cafe museum laptop phone camera game play "
    "podcast course lecture tour cruise flight train bakery pizza coffee sofa jacket bicycle app "
    "keyboard series documentary festival gym park beach market library opera comedy sequel menu",
    "val": "musical diner tablet workshop resort biography printer exhibition",
    "test": "thriller hostel headset ballet bistro scooter magazine seminar aquarium mattress "
    "cartoon ferry blender gallery soundtrack campsite",
}
_SAMPLING = {"model": MODEL, "max_completion_tokens": 20, "top_k": 50, "stop": ["\n"]}

log = logging.getLogger(__name__)


def demo(out: Path) -> Run:
    """Leaves a run in `out`, and the files that it was made from in `out`/data."""
    require_unused(out)
    data = out / "data"
    for split, subjects in _SUBJECTS.items():
        prompts = (opening.format(s) for s, opening in product(subjects.split(), _OPENINGS))
        lines = (json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        write_text(data / f"{split}_prompts.jsonl", "".join(lines))

    log.info("1. %s continues some review openings.", MODEL)
    sampling = {"data": data / "train_prompts.jsonl", "out": data / "answers.jsonl", "samples": 2}
    answers = generate(GenerateSettings.parse(_SAMPLING | sampling))

    log.info("\n2. A sentiment classifier scores each answer.")
    scoring = {"data": answers, "reward": REWARD, "out": data / "logs.jsonl"}
    logs = score(ScoreSettings.parse(scoring))

    log.info("\n3. It is trained on those logs.")
    training = {
        "data": logs,
        "val": data / "val_prompts.jsonl",
        "test": data / "test_prompts.jsonl",
        "reward": REWARD,
        "out": out,
        "steps": 40,
        "validations": 2,
        "eval_temperature": 1.0,
        "eval_samples": 2,
    }
    run = train(Request.of(_SAMPLING | training), shares_folder=True)
    show_ending(run)
    return run
