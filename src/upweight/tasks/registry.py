"""Every task: its name and its converter."""

import difflib
import re
from functools import partial

from upweight.errors import UserError
from upweight.settings.commands import ScienceQASettings
from upweight.tasks import (
    comet,
    dialogue,
    gsm8k,
    hh,
    knowledge,
    reddit,
    scienceqa,
    sentiment,
    squad,
    summaries,
    translation,
)
from upweight.tasks.task import Task

_SCIENCEQA = tuple(ScienceQASettings.model_fields)
_DECLARED = [
    Task("hh", hh.convert, aliases=("hh-rlhf",)),
    Task("comet", comet.convert, aliases=("atomic",)),
    Task("reddit_pos", partial(reddit.convert, train_on="upvoted")),
    Task("reddit_neg", partial(reddit.convert, train_on="downvoted")),
    Task("wow", partial(knowledge.convert, train_on=["wow"])),
    Task("faithdial", partial(knowledge.convert, train_on=["faithdial"])),
    Task("faithdial_wow", partial(knowledge.convert, train_on=["faithdial", "wow"])),
    Task("imdb", partial(sentiment.convert, positive_only=True), aliases=("IMDBForSeq2Seq",)),
    Task("sentiment", partial(sentiment.convert, positive_only=False), aliases=("sst2",)),
    Task("sentiment_pairs", sentiment.convert_pairs),
    Task("dailydialog", dialogue.convert),
    Task("xsum", summaries.convert),
    Task("cnn_dailymail", summaries.convert),
    Task("iwslt", translation.convert, aliases=("IWSLT2017EnDe", "iwslt2017")),
    Task("squad", squad.convert, aliases=("squad_v2",)),
    Task("gsm8k", gsm8k.convert),
    Task("scienceqa", partial(scienceqa.convert, usual_format="QCM-A"), options=_SCIENCEQA),
    Task(
        "scienceqa_rationale", partial(scienceqa.convert, usual_format="QCM-E"), options=_SCIENCEQA
    ),
]
TASKS: dict[str, Task] = {task.name: task for task in _DECLARED}


def get_task(name: str) -> Task:
    """The task of this name or alias, whatever its case and punctuation."""
    for task in TASKS.values():
        if _letters(name) in map(_letters, (task.name, *task.aliases)):
            return task
    close = difflib.get_close_matches(name.lower(), TASKS, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise UserError(f"Unknown task {name!r}. {hint}The tasks are {', '.join(TASKS)}.")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
