"""ScienceQA's prompt formats, such as QCM-E, laid out as MM-CoT and ARES lay them out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase


@dataclass(frozen=True, slots=True)
class Problem:
    """The parts of a question that a prompt format arranges."""

    question: str
    context: str
    """The hint and the caption."""
    choices: Sequence[str]
    answer: int
    lecture: str
    solution: str
    rationale: str | None = None
    """A generated one, for G."""

    @property
    def options(self) -> list[str]:
        return [f"({ascii_uppercase[n]}) {choice}" for n, choice in enumerate(self.choices)]

    @property
    def verdict(self) -> str:
        return f"The answer is ({ascii_uppercase[self.answer]})."

    def explanation(self, letters: str) -> str:
        """The lecture for L and the solution for E, in the order of `letters`."""
        return " ".join(self.lecture if letter == "L" else self.solution for letter in letters)


def prompt(problem: Problem, layout: str) -> str:
    inputs, outputs = layout.split("-")
    given = problem.rationale
    parts = {
        "Q": f"Question: {problem.question}",
        "C": f"Context: {problem.context.strip() or 'N/A'}",
        "M": f"Options: {' '.join(problem.options)}",
        "G": f"Solution: {problem.explanation('LE')}" if given is None else given,
        "A": f"Answer: {problem.verdict}",
        **{letters: f"BECAUSE: {problem.explanation(letters)}" for letters in ("L", "E", "LE")},
    }
    lines = [parts[letters] for letters in re.findall("LE|.", inputs)]
    lines += ["BECAUSE:"] if inputs == "QCA" else []
    return _one_line(*lines, "Answer:" if outputs == "A" else "Solution:")


def target(problem: Problem, layout: str) -> str:
    outputs = layout.split("-")[1]
    explanation = problem.explanation(outputs.replace("A", ""))
    if outputs.endswith("A"):
        return _one_line(explanation, problem.verdict)
    if outputs.startswith("A"):
        return _one_line(problem.verdict, "BECAUSE:", explanation)
    return _one_line("Solution:", explanation + "." * (outputs == "LE"))


def _one_line(*texts: str) -> str:
    return " ".join(" ".join(texts).split())
