"""The record of a sampled answer, and what is logged about a rollout of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Answer, Group
from upweight.data.tokenizing.alignment import last_tokens
from upweight.engine.decode.sampler import Rollout
from upweight.methods.base import Job
from upweight.models.policy import Policy
from upweight.rewards.total import Score
from upweight.rollout.answers import as_answer

Figures = dict[str, float | str]

_FEWEST_TO_JUDGE = 16
"""Fewer answers say too little about how often a reward fails."""


@dataclass(frozen=True)
class Experience:
    """One sampled answer. Tensors hold one value for each of its tokens."""

    prompt: Sequence[int]
    ids: Sequence[int]
    logprobs: Tensor
    rewards: Tensor
    """The answer's reward, on the tokens that earned it."""
    values: Tensor
    reference_logprobs: Tensor
    advantages: Tensor
    returns: Tensor
    sentence_rewards: Tensor
    """The part of `rewards` that sentences earned."""

    @property
    def group(self) -> Group:
        return Group(self.prompt, [self.ids])

    @property
    def kl(self) -> Tensor:
        return self.logprobs - self.reference_logprobs


def token_count(items: Sequence[Experience]) -> int:
    return sum(len(item.ids) for item in items)


def scored_samples(
    policy: Policy, job: Job, rows: Sequence[int], sampled: Sequence[Sequence[Rollout]]
) -> tuple[list[Answer], list[Score]]:
    """The answers that were sampled for these training prompts, end to end, and their scores."""
    answers = [
        as_answer(policy, job.splits.train[row], sample.ids, job.settings.stop)
        for row, samples in zip(rows, sampled, strict=True)
        for sample in samples
    ]
    scores = job.rewards.score(answers)
    if job.rewards.calls >= _FEWEST_TO_JUDGE:
        job.rewards.require_healthy()
    return answers, scores


def experience_of(
    prompt: Sequence[int], sample: Rollout, score: Score, decode: Callable[[Sequence[int]], str]
) -> Experience:
    """What neither a token nor a sentence earned of the reward goes on the last token."""
    assert score.total is not None
    logprobs = torch.tensor(sample.logprobs)
    zeros = torch.zeros_like(logprobs)
    rewards = torch.tensor(score.by_token) if score.by_token else zeros.clone()
    rewards[-1] += score.total - score.sentence_part - sum(score.by_token)
    earned = zeros.clone()
    places = last_tokens(decode, sample.ids, [sentence.end for sentence in score.sentences])
    for sentence, place in zip(score.sentences, places, strict=True):
        earned[place if sentence.end else -1] += sentence.credit
    values = torch.tensor(sample.values)
    return Experience(
        prompt, sample.ids, logprobs, rewards + earned, values, logprobs, zeros, zeros, earned
    )


def stored(answer: Experience) -> dict[str, Any]:
    """safetensors refuses tensors that share memory."""
    values = {field.name: getattr(answer, field.name) for field in fields(answer)}
    return {name: v.clone() if isinstance(v, Tensor) else v for name, v in values.items()}


def describe(
    samples: Sequence[Rollout], scores: Sequence[Score], groups: Sequence[Sequence[Experience]]
) -> Figures:
    """A rollout's diagnostics. `groups` hold only the answers that are trained on."""
    columns = {"reward": [score.total for score in scores]} | {
        f"reward/{name}": [score.components[name] for score in scores]
        for name in scores[0].components
    }
    measured = {name: [v for v in values if v is not None] for name, values in columns.items()}
    figures: Figures = {name: fmean(values) for name, values in measured.items() if values}
    figures |= {
        "reward_failures": len(scores) - len(measured["reward"]),
        "entropy": fmean(entropy for sample in samples for entropy in sample.entropies),
        "length": fmean(len(sample.ids) for sample in samples),
        "stop_rate": fmean(sample.stopped for sample in samples),
    }
    if counts := [sum(one.end > 0 for one in s.sentences) for s in scores if s.sentences]:
        figures["sentences"] = fmean(counts)
    totals = [[answer.rewards.sum().item() for answer in group] for group in groups]
    if compared := [rewards for rewards in totals if len(rewards) > 1]:
        figures["constant_groups"] = fmean(len(set(rewards)) == 1 for rewards in compared)
    return figures
