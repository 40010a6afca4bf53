"""Whether two answers are mathematically equal, by math-verify, within a time limit."""

import json
import re
import sys
import weakref
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from upweight.errors import UserError
from upweight.rewards import math_worker
from upweight.rewards.base import Failure
from upweight.rewards.numbers import respelt, stated_answer, tagged_answer, with_decimal_points
from upweight.runtime.terminal import counted


class MathChecker:
    """Compares an answer with the right one in a worker process, restarted after a timeout."""

    _worker: Any

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._start()

    def __call__(self, text: str, gold: str) -> float | Failure:
        # In a formula, 3,5 may also be a list of two numbers.
        for pair in dict.fromkeys(
            (_boxed(text, commas), _boxed(gold, commas)) for commas in (False, True)
        ):
            if result := self._compared(pair, gold):
                return result
        return 0.0

    def _compared(self, pair: tuple[str, str], gold: str) -> float | Failure:
        if not self._stop.alive:
            self._start()
        reply = ""
        try:
            print(json.dumps(pair), file=self._worker.stdin, flush=True)
            reply = self._worker.stdout.readline()  # Empty if the worker has timed out.
        finally:
            if not reply:  # Also after Ctrl-C, or a late reply would be read as the next one.
                self._stop()
        if not reply:
            return Failure(
                f"could not check an answer within timeout={counted(self._seconds, 'second')}"
            )
        if (equal := json.loads(reply)) is None:
            return Failure(f"cannot read the right answer {gold!r:.80}", "prompt")
        return float(equal)

    def _start(self) -> None:
        # -P keeps this folder's numbers.py from hiding the standard library's.
        command = [sys.executable, "-P", math_worker.__file__, str(self._seconds)]
        # A session of its own spares it the first Ctrl-C, after which a run finishes its update.
        self._worker = Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True, start_new_session=True
        )
        self._stop = weakref.finalize(self, _end, self._worker)
        if not self._worker.stdout.readline():
            raise UserError("The reward math cannot import math-verify. Install it again with pip.")


def _end(worker: Popen[str]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


def _boxed(text: str, decimal_commas: bool) -> str:
    """math-verify finds boxes and delimited formulas, but not a bare one or GSM8K's ####."""
    text = respelt(tagged_answer(text))
    text = re.sub(r"(?<=\d)[eE]([-+]?\d+)\b", r" \\times 10^{\1}", text)
    is_prose = stated_answer(text) is None and "$" not in text and "\\" not in text
    text = with_decimal_points(text) if decimal_commas or is_prose else text
    stated = stated_answer(text)
    # Several boxes may be one answer, such as two roots, which the library joins.
    if not stated or (text.count("\\boxed") > 1 and "####" not in text):
        return text
    return "\\boxed{" + stated.replace("$", "").strip().rstrip(".") + "}"
