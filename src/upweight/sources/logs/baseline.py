"""The baseline V(x) that turns logged rewards into advantages."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
import torch

from upweight.data.scale import RewardScale
from upweight.data.splits import Splits, hold_out
from upweight.errors import UserError
from upweight.models.fingerprint import fingerprint
from upweight.models.policy import Policy
from upweight.models.value_estimator import ValueTargets, fit_value
from upweight.rewards.total import Rewards
from upweight.runtime.cache import Cache, digest
from upweight.runtime.progress import progress
from upweight.runtime.terminal import counted
from upweight.sampling.answers import generate_answers, sampling_params
from upweight.sampling.generator import Generator
from upweight.settings.decoding import DecodingSettings
from upweight.settings.run import HeldOutSettings
from upweight.settings.sources import BaselineSettings
from upweight.sources.logs.answers import LoggedAnswer
from upweight.sources.logs.group_baseline import GroupBaseline, Grouped
from upweight.sources.logs.scaling import Scaling

Prompt = tuple[int, ...]
FOLDS = 5
_PATIENCE = 2
_ENOUGH_SIBLINGS = 0.5
"""The share of answers that must have another to the same prompt, for `auto` to take groups."""

log = logging.getLogger(__name__)


class BaselineFitSettings(BaselineSettings, HeldOutSettings, DecodingSettings):
    """What `Baseline` reads."""


class Baseline:
    """V(x): from a prompt's other answers, or a value estimator fitted on logs or generations."""

    def __init__(
        self,
        settings: BaselineFitSettings,
        splits: Splits,
        rewards: Rewards,
        cache: Cache,
        siblings: bool,
    ) -> None:
        """With `siblings`, --value-source auto may take a prompt's other answers."""
        self._settings, self._splits, self._rewards, self._cache = settings, splits, rewards, cache
        source = settings.value_source
        self._may_group = source == "groups" or (source == "auto" and siblings)
        self.may_generate = source != "logs" and not self._may_group and bool(rewards.trained)

    def advantages(
        self,
        reference: Generator,
        train: Sequence[LoggedAnswer],
        held_out: Sequence[LoggedAnswer],
        scaling: Scaling,
    ) -> list[float]:
        """R - V(x), unclamped, for the training answers and then the held-out ones."""
        settings = self._settings
        if self._may_group:
            grouped = _grouped(train, bool(settings.rounds))
            is_asked = settings.value_source == "groups" or settings.rounds
            if is_asked or np.mean(grouped.siblings > 0) >= _ENOUGH_SIBLINGS:
                return _against_siblings(grouped, _grouped(held_out, sampled=False))
        rows = [*train, *held_out]
        prompts = list(dict.fromkeys(tuple(row.group.prompt) for row in rows))
        if self.may_generate and scaling.live:
            targets, folds = self._generated_rewards(reference, scaling.live), 1
            log.info(
                "Each answer is compared with the reward that its prompt usually gets, as "
                "predicted from the reference model's answers to %s.",
                counted(len(targets), "prompt"),
            )
        else:
            targets, folds = _means((row.group.prompt, row.reward) for row in train), FOLDS
            if len(targets) < FOLDS:
                log.info("With so few prompts, each answer is compared with all the other answers.")
                return _against_the_others(train, held_out)
            log.info(
                "Each answer is compared with the reward that its prompt usually gets, as "
                "predicted from the rest of the logs."
            )
        if len(distinct := set(targets.values())) == 1:
            # No estimator is fitted, since its rounding errors would look like advantages.
            (value,) = distinct
            return [row.reward - value for row in rows]

        max_value = scaling.logged.max_value
        options = {k: v for k, v in settings if k.startswith("value_") or k == "seed"}
        data = [(digest(prompt), targets.get(prompt)) for prompt in (*targets, *prompts)]
        key = digest("values", folds, fingerprint(reference.policy), data, options, max_value)

        def compute(_: object) -> list[list[float]]:
            return [_predicted(reference.policy, targets, prompts, folds, max_value, settings)]

        value_of = dict(zip(prompts, self._cache.fetch([key], str, compute)[0], strict=True))
        return [row.reward - value_of[tuple(row.group.prompt)] for row in rows]

    def _generated_rewards(self, reference: Generator, scale: RewardScale) -> dict[Prompt, float]:
        settings, splits = self._settings, self._splits
        examples = splits.val or hold_out(splits.train, settings.eval_prompts, settings.seed)[1]
        params = sampling_params(
            reference.policy, settings, settings.eval_temperature, settings.eval_samples
        )
        generated = generate_answers(reference, examples, params, settings.seed, self._cache)
        scores = self._rewards.counted(self._rewards.score([one.answer for one in generated]))
        self._rewards.require_healthy()
        if all(score.total is None for score in scores):
            raise UserError(
                "The reward failed on every answer that was generated to fit the baseline. "
                "Mend it, or use --value-source logs."
            )
        return _means(
            (one.group.prompt, scale(score.total))
            for one, score in zip(generated, scores, strict=True)
            if score.total is not None
        )


def _predicted(
    reference: Policy,
    rewards: dict[Prompt, float],
    prompts: Sequence[Prompt],
    folds: int,
    max_value: float,
    settings: BaselineFitSettings,
) -> list[float]:
    """The value of each prompt, from estimators that are fitted on `rewards`.

    With one fold, as published, the epoch with the least training error is kept. With more,
    estimator k values fold k without having seen it, and stops early by fold k + 1. A prompt
    outside the fit gets the estimators' mean.
    """
    known = list(rewards)
    order = np.random.default_rng(settings.seed).permutation(len(known))
    fitted = [known[index] for index in order[: max(settings.value_prompts, FOLDS)]]
    states = dict(_states(reference, fitted))
    targets = ValueTargets([states[p] for p in fitted], torch.tensor([rewards[p] for p in fitted]))
    estimators, values, device = [], dict[Prompt, float](), reference.hardware.device
    for fold in range(folds):
        learnt, judged_on, patience = targets, targets, np.inf
        if folds > 1:
            distance = (np.arange(len(fitted)) - fold) % folds
            parts = (np.flatnonzero(part).tolist() for part in (distance > 1, distance == 1))
            (learnt, judged_on), patience = (targets[part] for part in parts), _PATIENCE
        # Seeded anew, or earlier fits' lengths would leak this fold's rewards into the RNG.
        torch.manual_seed(settings.seed)
        estimators.append(fit_value(learnt, judged_on, max_value, settings, device, patience))
        predicted = estimators[-1].predict(targets.states[fold::folds]).tolist()
        values |= dict(zip(fitted[fold::folds], predicted, strict=True))
    for prompt, own in _states(reference, [p for p in prompts if p not in values]):
        values[prompt] = fmean(each.predict([own]).item() for each in estimators)
    return [values[prompt] for prompt in prompts]


def _states(reference: Policy, prompts: Sequence[Prompt]) -> Iterable[tuple[Prompt, torch.Tensor]]:
    with progress("Reading prompts", len(prompts)) as advance:
        for index, states in reference.prompt_states(prompts):
            yield prompts[index], states.to("cpu", reference.hardware.dtype)
            advance(1)


def _means(rewards: Iterable[tuple[Sequence[int], float]]) -> dict[Prompt, float]:
    by_prompt = defaultdict(list)
    for prompt, reward in rewards:
        by_prompt[tuple(prompt)].append(reward)
    return {prompt: _mean(values) for prompt, values in by_prompt.items()}


def _mean(values: Sequence[float]) -> float:
    """Exact for equal values, so that rounding gives none of them an advantage."""
    return values[0] + fmean(value - values[0] for value in values)


def _grouped(answers: Sequence[LoggedAnswer], sampled: bool) -> Grouped:
    """By prompt. Several ratings of a prompt's only answer are not compared with each other.

    If that answer was `sampled` anew each time they are, and each counts as their mean.
    """
    rows = [
        (hash(tuple(a.group.prompt)), hash(tuple(a.group.completions[0])), a.reward)
        for a in answers
    ]
    variety = Counter(prompt for prompt, _ in {row[:2] for row in rows})
    means = _means(([prompt], reward) for prompt, _, reward in rows if variety[prompt] == 1)
    if sampled:
        return Grouped.of((prompt, means.get((prompt,), reward)) for prompt, _, reward in rows)
    return Grouped.of(
        (prompt if variety[prompt] > 1 else (place,), reward)
        for place, (prompt, _, reward) in enumerate(rows)
    )


def _against_siblings(train: Grouped, held_out: Grouped) -> list[float]:
    fitted = GroupBaseline.fit(train)
    log.info(
        "Each answer is compared with the other answers to its prompt and with the overall mean. "
        "%.0f%% of the variation in rewards is due to the prompt.",
        100 * fitted.prompt_share,
    )
    return [*fitted.advantages(train), *fitted.advantages(held_out)]


def _against_the_others(
    train: Sequence[LoggedAnswer], held_out: Sequence[LoggedAnswer]
) -> list[float]:
    mean, count = _mean([row.reward for row in train]), len(train)
    leave_one_out = count / max(count - 1, 1)
    return [
        *((row.reward - mean) * leave_one_out for row in train),
        *(row.reward - mean for row in held_out),
    ]
