"""`--rounds`: the policy's own scored answers, which join the logs while it trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from upweight.data.reading import sentence_column
from upweight.data.reading.answer_rows import answer_row
from upweight.data.records import Completion, Example, Group, Sentence
from upweight.methods.base import Job
from upweight.methods.experience import Figures, describe, scored_samples
from upweight.models.policy import Policy
from upweight.rewards.total import RewardFailure
from upweight.rollout.answers import as_answer, rollout_decoding
from upweight.runtime.files import json_line, write_text
from upweight.runtime.processes import on_first
from upweight.settings.train import TrainSettings
from upweight.training.order import shuffled_batch

FILE = "sampled.jsonl"


@dataclass(frozen=True, slots=True)
class Sampled:
    round: int
    example: int
    ids: Sequence[int]
    reward: float
    sentences: Sequence[Sentence]


def answers_per_round(settings: TrainSettings, prompts: int) -> int:
    return min(settings.rollout_size or prompts, prompts) * (settings.samples or 1)


def answers_seen(settings: TrainSettings, logged: int, prompts: int) -> int:
    """In one pass over the logs in each round, as they grow."""
    each = answers_per_round(settings, prompts)
    return sum(logged + number * each for number in range(1, (settings.rounds or 0) + 1)) or logged


class Rounds:
    """The updates are shared equally between the rounds."""

    def __init__(self, policy: Policy, job: Job) -> None:
        self._policy, self._job = policy, job
        self.count = job.settings.rounds or 0
        self.sampled: list[Sampled] = []

    @property
    def begun(self) -> int:
        return self.sampled[-1].round if self.sampled else 0

    def steps(self, total: int) -> range:
        """Those of the current round: none before the first, and all in a run without rounds."""
        if not self.count:
            return range(total)
        return range(max(self.begun - 1, 0) * total // self.count, self.begun * total // self.count)

    def begin(self) -> Figures:
        """Sample and score the next round's answers. If that fails, nothing has changed."""
        settings, train, number = self._job.settings, self._job.splits.train, self.begun + 1
        rows = self._prompts_of(number)
        prompts = [self._policy.codec.prompt_ids(train[row]) for row in rows]
        keys = [(settings.seed, number, row, 1) for row in rows]
        sampled = self._policy.sample(prompts, keys, rollout_decoding(self._policy, settings))
        answers, scores = scored_samples(self._policy, self._job, rows, sampled)
        flat = [(row, one) for row, group in zip(rows, sampled, strict=True) for one in group]
        fresh = [
            Sampled(number, row, sample.ids, score.total, score.sentence_rewards)
            for (row, sample), score in zip(flat, scores, strict=True)
            if score.total is not None
        ]
        if not fresh:
            raise RewardFailure(
                f"The reward failed on every answer of round {number}. "
                "Mend it, then continue with --resume."
            )
        on_first(lambda: self._write([*self.sampled, *fresh]))
        self.sampled += fresh
        figures = describe([sample for _, sample in flat], scores, groups=[])
        return figures | {"sample": answers[0].text}

    def examples(self) -> list[Example]:
        """Each sampled answer with its prompt, as if it had been logged."""
        return list(map(self._example, self.sampled))

    def groups(self) -> list[Group]:
        """The same as ids: those that were sampled, which their text need not give back."""
        train, codec = self._job.splits.train, self._policy.codec
        return [Group(codec.prompt_ids(train[one.example]), [one.ids]) for one in self.sampled]

    def state(self) -> dict[str, Any]:
        """As tensors, since a checkpoint has little room for JSON."""
        answers = self.sampled
        counts = [[a.round, a.example, len(a.ids), len(a.sentences)] for a in answers]
        return {
            "counts": torch.tensor(counts, dtype=torch.long),
            "ids": torch.tensor([token for a in answers for token in a.ids], dtype=torch.long),
            "rewards": torch.tensor([a.reward for a in answers], dtype=torch.float64),
            "sentences": torch.tensor(
                [one for a in answers for one in a.sentences], dtype=torch.float64
            ),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        ids, spans = iter(state["ids"].tolist()), iter(state["sentences"].tolist())
        rows = zip(state["counts"].tolist(), state["rewards"].tolist(), strict=True)
        self.sampled = [
            Sampled(
                number,
                example,
                list(islice(ids, tokens)),
                reward,
                [Sentence(int(start), int(end), r) for start, end, r in islice(spans, sentences)],
            )
            for (number, example, tokens, sentences), reward in rows
        ]

    def _prompts_of(self, number: int) -> list[int]:
        """The next prompts of one shuffled order, which wraps around so that no round is short."""
        settings, count = self._job.settings, len(self._job.splits.train)
        order = shuffled_batch(count, count, settings.seed, 0)
        size = min(settings.rollout_size or count, count)
        return [order[place % count] for place in range((number - 1) * size, number * size)]

    def _example(self, one: Sampled) -> Example:
        text = self._policy.text(one.ids, self._job.settings.stop)
        completion = Completion(text, one.reward, sentences=one.sentences)
        return replace(self._job.splits.train[one.example], completions=[completion])

    def _write(self, sampled: Sequence[Sampled]) -> None:
        """Scores may have been paid for, so they are kept as a log that any run can read."""
        lines = []
        for one in sampled:
            example = self._job.splits.train[one.example]
            answer = as_answer(self._policy, example, one.ids, self._job.settings.stop)
            row = answer_row(answer, bool(example.completions))
            row |= {"reward": one.reward, "round": one.round}
            if one.sentences:
                row[sentence_column.COLUMN] = sentence_column.to_cell(answer.text, one.sentences)
            lines.append(json_line(row))
        write_text(Path(self._job.settings.out, FILE).expanduser(), "".join(lines))
