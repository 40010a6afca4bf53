"""`--rounds`: the policy's own scored answers, which join the logs while it trains."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from upweight.data.records import Completion, Example, Group, Sentence
from upweight.engine.sampler import Rollout
from upweight.evaluation.records import Output
from upweight.rewards.failures import RewardFailure
from upweight.runtime.files import json_line, write_text
from upweight.runtime.processes import first_only
from upweight.sampling.answers import Generated
from upweight.settings.train import TrainSettings
from upweight.training.collector import Collector, Metrics, rollout_metrics
from upweight.training.order import shuffled_batch
from upweight.training.rollout_log import scored_row

FILE = "sampled.jsonl"


@dataclass(frozen=True, slots=True)
class Sampled:
    """One scored answer of a round."""

    round: int
    example: int
    generated: Generated
    reward: float
    sentences: Sequence[Sentence]


class Rounds:
    """The answers sampled so far. The updates are shared equally between the rounds."""

    def __init__(self, collector: Collector, settings: TrainSettings) -> None:
        self._collector, self._examples = collector, collector.examples
        self.count, self._seed, self._out = settings.rounds or 0, settings.seed, settings.out
        self._size = min(settings.rollout_size or len(self._examples), len(self._examples))
        self.sampled: list[Sampled] = []

    @property
    def begun(self) -> int:
        return self.sampled[-1].round if self.sampled else 0

    def steps(self, total: int) -> range:
        """The current round's steps: none before the first round, and all without rounds."""
        if not self.count:
            return range(total)
        return range(max(self.begun - 1, 0) * total // self.count, self.begun * total // self.count)

    def begin(self) -> tuple[Metrics, list[Output]]:
        """Sample and score the next round's answers. If that fails, nothing has changed."""
        number, count = self.begun + 1, len(self._examples)
        # One shuffled order of the prompts, which wraps around so that no round is short.
        order = shuffled_batch(count, count, self._seed, 0)
        rows = [
            order[place % count] for place in range(self.begun * self._size, number * self._size)
        ]
        self._collector.continue_after(self.begun)
        self._collector.generator.sync_weights()
        scored = self._collector.score(rows, self._collector.sample(rows, number), number)
        fresh = [
            Sampled(number, one.row, one.generated, one.score.total, one.score.sentence_rewards)
            for one in scored
            if one.score.total is not None
        ]
        if not fresh:
            raise RewardFailure(
                f"The reward failed on every answer of round {number}. "
                "Mend it, then continue with --resume."
            )
        self._write([*self.sampled, *fresh])
        self.sampled += fresh
        return rollout_metrics(scored), self._collector.outputs(scored)

    def as_logs(self) -> tuple[list[Example], list[Group]]:
        """Each answer as a logged one, with its sampled ids, which tokenizing may not give back."""
        examples = []
        for one in self.sampled:
            text, episode = one.generated.answer.text, one.generated.answer.episode
            completion = Completion(text, one.reward, sentences=one.sentences, episode=episode)
            examples.append(replace(self._examples[one.example], completions=[completion]))
        return examples, [one.generated.group for one in self.sampled]

    def state(self) -> dict[str, Any]:
        """As tensors, since a checkpoint has little room for JSON."""
        answers, groups = self.sampled, [one.generated.group for one in self.sampled]
        counts = [
            [one.round, one.example, len(group.completions[0]), len(one.sentences)]
            for one, group in zip(answers, groups, strict=True)
        ]
        episodes = [
            {"prompt": one.generated.group.prompt, "episode": one.generated.answer.episode}
            for one in answers
            if one.generated.answer.episode
        ]
        columns: dict[str, tuple[Any, torch.dtype]] = {
            "counts": (counts, torch.long),
            "ids": ([token for group in groups for token in group.completions[0]], torch.long),
            "loss_mask": ([flag for group in groups for flag in group.loss_mask], torch.bool),
            "stopped": ([one.generated.stopped for one in answers], torch.bool),
            "rewards": ([one.reward for one in answers], torch.float64),
            "sentences": ([span for one in answers for span in one.sentences], torch.float64),
        }
        as_json = torch.frombuffer(bytearray(json.dumps(episodes), "ascii"), dtype=torch.uint8)
        tensors = {key: torch.tensor(rows, dtype=dtype) for key, (rows, dtype) in columns.items()}
        return {"episodes": as_json, **tensors}

    def load_state(self, state: Mapping[str, Any]) -> None:
        ids, mask, spans = (iter(state[key].tolist()) for key in ("ids", "loss_mask", "sentences"))
        columns = (state[key].tolist() for key in ("counts", "rewards", "stopped"))
        episodes = iter(json.loads(state["episodes"].numpy().tobytes()))
        self.sampled = []
        for (number, example, tokens, count), reward, stopped in zip(*columns, strict=True):
            rollout = Rollout(
                list(islice(ids, tokens)), stopped=stopped, loss_mask=list(islice(mask, tokens))
            )
            rollout = replace(rollout, **next(episodes, {}))
            [generated] = self._collector.decoded(example, [rollout])
            sentences = [
                Sentence(int(start), int(end), r) for start, end, r in islice(spans, count)
            ]
            self.sampled.append(Sampled(number, example, generated, reward, sentences))

    @first_only
    def _write(self, sampled: Sequence[Sampled]) -> None:
        """Scores may have been paid for, so they are kept as a log that any run can read."""
        lines = []
        for one in sampled:
            example, answer = self._examples[one.example], one.generated.answer
            row = scored_row(example, answer, one.reward, one.sentences)
            lines.append(json_line(row | {"round": one.round}))
        write_text(Path(self._out, FILE).expanduser(), "".join(lines))
