"""A chat model learns to turn customers' messages into JSON tickets, from rated answers."""

import csv
import logging
import shlex
import shutil
import textwrap
from collections.abc import Iterable
from pathlib import Path

from upweight.commands.demos import ticket_checker
from upweight.commands.demos.ending import show_ending
from upweight.commands.demos.ticket_data import Row, messages, rated_answers
from upweight.commands.train import train
from upweight.planning.request import Request
from upweight.run import Run
from upweight.runtime.files import atomic, require_unused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = (
    "Turn the last message into a ticket. The request is refund, replacement or repair. "
    "Reply with JSON only.\n\n"
    "Message: My mug leaks. Refund it. Order 52.\n"
    'Ticket: {"order": 52, "product": "mug", "request": "refund"}\n\n'
    "Message: {prompt}\nTicket:"
)
MESSAGES = {"train": 81, "val": 9, "test": 30}
SETTINGS = {"epochs": 2, "batch_size": 6, "validations": 3}

log = logging.getLogger(__name__)


def demo(out: Path) -> Run:
    """Leaves a run in `out`, and the files that it was made from in `out`/data."""
    require_unused(out)
    data = out / "data"
    _write_csv(data / "rated.csv", rated_answers(MESSAGES["train"]))
    for split in ("val", "test"):
        held_out = (
            {"message": text, **ticket} for text, ticket in messages(split, MESSAGES[split])
        )
        _write_csv(data / f"{split}.csv", held_out)
    shutil.copyfile(ticket_checker.__file__, data / "checker.py")

    log.info(
        "%s learns to turn customers' messages into JSON tickets.\n\n"
        "Before and after, it is asked:\n\n%s\n\n"
        "It learns from %s, a spreadsheet of good and bad answers with 1 to 5 stars. The "
        "messages, answers and stars are generated. On messages that it never saw, %s gives 0 "
        "for anything but JSON, and otherwise the share of the fields that are right.\n",
        MODEL,
        textwrap.indent(INSTRUCTION, "  "),
        data / "rated.csv",
        data / "checker.py",
    )
    settings = {
        "model": MODEL,
        "data": data / "rated.csv",
        "prompt_column": "message",  # or it would be `request`
        "val": data / "val.csv",
        "test": data / "test.csv",
        "reward": f"{data / 'checker.py'}:right_fields",
        "prompt_template": INSTRUCTION,
        "out": out,
    }
    run = train(Request.of(settings | SETTINGS), shares_folder=True)
    show_ending(run)
    command = shlex.join(["upweight", "chat", str(run)])
    log.info("\nTry it with a message of your own:\n  %s", command)
    return run


def _write_csv(path: Path, rows: Iterable[Row]) -> None:
    listed = list(rows)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(listed[0]))
        table.writeheader()
        table.writerows(listed)
