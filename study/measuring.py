"""A checkpoint's answers, with their rewards and its KL.

`evaluate` would load the starting model and the reward anew for each, and run the exact KL, which
together would double the study's time.
"""

from pathlib import Path

import torch

import upweight
from study.design import Task
from study.inputs import Row
from upweight.commands.inputs import rewards_for
from upweight.data.reading.dataset import read_dataset
from upweight.planning.merging import command_settings
from upweight.runtime.cache import Cache
from upweight.sampling.answers import Generated, sampling_params
from upweight.settings.commands import EvaluateSettings

_loaded: dict[Path, "Tester"] = {}


class Tester:
    """A task's starting model, its reward and a seed's test prompts."""

    def __init__(self, task: Task, prompts: Path) -> None:
        given = {"data": str(prompts), "reward": [task.reward], "out": "unused"}
        settings = command_settings(EvaluateSettings, {**task.settings, **given})
        self._task, self._start = task, upweight.load_policy(**task.settings)
        self._examples = read_dataset(settings.data, settings).examples
        self._rewards = rewards_for(settings, [], Cache(None), settings.device)
        self._params = sampling_params(self._start, settings, temperature=1.0, samples=1)

    @torch.no_grad()
    def answers(self, model: Path | None, key: tuple[int, ...]) -> list[Row]:
        """All models get the same random numbers for a `key`. None is the starting model."""
        settings = {**self._task.settings, "model": model}
        policy = upweight.load_policy(**settings) if model else self._start
        prompts = [policy.codec.prompt_ids(example) for example in self._examples]
        keys = [(*key, place) for place in range(len(prompts))]
        rollouts = [one for (one,) in policy.sample(prompts, keys, self._params)]
        generated = [
            Generated.of(policy, *parts, stop=())
            for parts in zip(self._examples, prompts, rollouts, strict=True)
        ]
        scores = self._rewards.score([one.answer for one in generated])
        kls = [0.0] * len(prompts)
        if model:
            before = self._start.logprobs([one.group for one in generated])
            kls = [
                sum(new.logprobs) - old.sum().item()
                for new, old in zip(rollouts, before, strict=True)
            ]
        return [
            {"answer": one.answer.text, "reward": score.total, "kl": kl}
            for one, score, kl in zip(generated, scores, kls, strict=True)
        ]


def tester(task: Task, prompts: Path) -> Tester:
    """The last one is kept, since trials come task by task and seed by seed."""
    if prompts not in _loaded:
        _loaded.clear()
        _loaded[prompts] = Tester(task, prompts)
    return _loaded[prompts]
