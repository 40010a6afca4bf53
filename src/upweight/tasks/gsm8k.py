"""GSM8K: school arithmetic problems with worked solutions."""

import re

from upweight.tasks.source import TaskSource
from upweight.tasks.task import Converted, Dropped, exchange

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_OTHER_VERSIONS = ("*_socratic.*", "socratic/*", "example_model_solutions.*")


def convert(source: TaskSource) -> Converted:
    for record in source.records(skip=_OTHER_VERSIONS):
        question, solution = record.text("question"), record.text("answer")
        if "####" in solution:
            yield exchange(question, _CALCULATOR_NOTE.sub("", solution), record.split)
        else:
            yield Dropped("the solution lacks its closing '#### NUMBER'")
