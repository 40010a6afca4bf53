"""Putting a policy to held-out prompts: its answers, their rewards, its KL and its perplexity."""

import logging
import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from itertools import compress
from statistics import fmean
from typing import Any, NamedTuple

import torch

from upweight.data.lookup import lookup
from upweight.data.reading.episodes import episode_row, task_of
from upweight.data.records import Answer, Example, Group
from upweight.data.tokenizing.codec import tokenize
from upweight.data.tokenizing.template import TemplateRefusal
from upweight.engine.sampler import SamplingParams
from upweight.evaluation.breakdown import categories_of
from upweight.evaluation.records import Output, ScoredSentence, scored_alike
from upweight.evaluation.summary import NO_REWARD
from upweight.evaluation.trained_prompts import is_among
from upweight.models.policy import Policy
from upweight.rewards.total import Rewards, Score, by_unique_name
from upweight.runtime.cache import Cache, digest
from upweight.sampling.answers import Generated, generate_answers
from upweight.sampling.episodes.answers import episode_answers
from upweight.sampling.episodes.credit import credited
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.sampling.generator import Generator
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.rewards import RewardSettings

UseReference = Callable[[], AbstractContextManager[Policy]]

log = logging.getLogger(__name__)


class EvaluatorSettings(MetricSettings, DecodingSettings, RewardSettings):
    """What `train` and `evaluate` both have."""


class Draft(NamedTuple):
    """A generated answer that may yet have to be scored."""

    output: Output
    answer: Answer
    score: Score | None = None
    """An episode is scored at once, while its environment lives."""


@dataclass(frozen=True)
class Evaluator:
    """Generates answers to held-out prompts, and scores them."""

    settings: EvaluatorSettings
    params: SamplingParams
    rewards: Rewards
    cache: Cache
    episodes: EpisodeRunner | None = None
    seen: Container[bytes] = ()
    """The ids of the prompts that helped to make the model."""
    unfinished: Cache | None = None
    """Holds finished episodes until the command has ended."""

    def validated(
        self, drafts: Sequence[Draft], start: Callable[[], Sequence[Draft]] | None
    ) -> list[Output]:
        """`start` gives the starting model's answers, if these are a later model's."""
        scores = self._scores(drafts, range(len(drafts)))
        self.rewards.require_healthy(_caused_failures(scores) if start else 0)
        if start:
            answers = [draft.answer for draft in drafts]
            scores = self.rewards.with_leads(scores, answers, lambda: [d.answer for d in start()])
        return self._with_scores(drafts, self.rewards.counted(scores))

    def drafts(
        self,
        generator: Generator,
        examples: Sequence[Example],
        reference: UseReference | None = None,
    ) -> list[Draft]:
        seed, policy = self.settings.seed, generator.policy
        if self.episodes:
            generated, outputs, scores = self._episodes(self.episodes, generator, examples)
        else:
            generated = generate_answers(generator, examples, self.params, seed, self.cache)
            outputs = [self._output(one.answer, Score(None, {})) for one in generated]
            scores = []
        tokens = [sum(one.group.loss_mask) for one in generated]
        groups = [one.group for one in compress(generated, tokens)]
        kls = iter(_exact_kl(policy, reference, groups) if reference and groups else ())
        seen, drafts = [is_among(example, self.seen) for example in examples], []
        for place, (output, one, n) in enumerate(zip(outputs, generated, tokens, strict=True)):
            output = replace(
                output, tokens=n, stopped=one.stopped, kl=next(kls, None) if n else None
            )
            output = replace(output, seen=seen[place // self.params.samples])
            drafts.append(Draft(output, one.answer, scores[place] if scores else None))
        return drafts

    def scored_together(
        self, before: Sequence[Draft], after: Sequence[Draft]
    ) -> tuple[list[Output], list[Output]]:
        """In one call, the two sides taking turns to go first, so that drift favours neither."""
        drafts, count = [*before, *after], len(before)
        order = list(range(len(drafts)))
        if before:
            order.sort(key=lambda at: (at % count, (at % count + at // count) % 2))
        scores = self._scores(drafts, order)
        self.rewards.require_healthy(_caused_failures(scores[count:]) if before else 0)
        if before and self.episodes:  # They were not scored side by side.
            old, new = ([draft.answer for draft in side] for side in (before, after))
            scores[count:] = self.rewards.with_leads(scores[count:], new, lambda: old)
        outputs = self._with_scores(drafts, self.rewards.counted(scores, afresh=True))
        return scored_alike(outputs[:count], outputs[count:])

    def gold(self, examples: Sequence[Example]) -> list[Output]:
        """The data's own answers, scored like generated ones. They are no match for episodes."""
        if self.episodes:
            return []
        return self._scored(
            [
                answer
                for example in examples
                for answer, one in zip(example.answers, example.completions, strict=True)
                if not one.rejected
            ]
        )

    def description(self) -> dict[str, Any]:
        """What `compare` checks before it pairs two runs."""
        rewards = [f"{spec.weight:g} * {spec.name}" for spec in self.settings.reward if spec.train]
        limits = self.episodes.limits if self.episodes else {}
        options = (asdict(self.params) | limits).items()
        return {
            "scored_by": " + ".join(sorted(rewards)),
            "decoding": ", ".join(f"{name} {value}" for name, value in options if value),
        }

    def _episodes(
        self, runner: EpisodeRunner, generator: Generator, examples: Sequence[Example]
    ) -> tuple[list[Generated], list[Output], list[Score]]:
        generated, outputs, given = [], [], []
        how = self.params, self.settings.seed, self.rewards, self.unfinished
        for example, one, score in episode_answers(runner, generator, examples, *how):
            one, score = credited(one, score)
            row, prompt = episode_row(one.answer, score.total), task_of(example).prompt
            # A logged observation may be all that tells two examples apart.
            context = example.context + digest(example.prompt) * (prompt != example.prompt)
            output = self._output(one.answer, score)
            outputs.append(replace(output, prompt=prompt, context=context, episode=row))
            generated.append(one)
            given.append(score)
        return generated, outputs, given

    def _scores(self, drafts: Sequence[Draft], order: Iterable[int]) -> list[Score]:
        waiting = {at: drafts[at].answer for at in order if not drafts[at].score}
        scores = dict(zip(waiting, self.rewards.score([*waiting.values()]), strict=True))
        return [draft.score or scores[at] for at, draft in enumerate(drafts)]

    def _with_scores(self, drafts: Sequence[Draft], scores: Sequence[Score]) -> list[Output]:
        return [
            replace(
                draft.output,
                reward=score.total,
                components=score.components,
                sentences=self._sentences(score),
                failed=score.cause == "answer" and score.total is not None,
            )
            for draft, score in zip(drafts, scores, strict=True)
        ]

    def _scored(self, answers: Sequence[Answer]) -> list[Output]:
        outputs = map(self._output, answers, self.rewards.score(answers))
        return [replace(output, gold=()) for output in outputs]  # Each would store all the others.

    def _output(self, answer: Answer, score: Score) -> Output:
        column = self.settings.knowledge_column
        return Output(
            answer.prompt,
            answer.text,
            score.total,
            score.components,
            gold=answer.gold,
            knowledge=lookup(answer.columns, column) if column else None,
            categories=categories_of(answer.columns, self.settings.breakdown),
            sentences=self._sentences(score),
            images=tuple(answer.images),
            context=answer.context,
        )

    def _sentences(self, score: Score) -> tuple[ScoredSentence, ...]:
        """Coloured by the trained rewards or, where none scores sentences, by the reported ones."""
        specs = by_unique_name(self.settings.reward)
        sentences = []
        for one in score.sentences:
            trained = any(specs[name].train for name in one.components)
            reported = (specs[n].weight * (s - specs[n].neutral) for n, s in one.components.items())
            credit = one.credit if trained else sum(reported)
            if one.start < one.end:
                sentences.append(ScoredSentence(one.start, one.end, one.components, credit))
        return tuple(sentences)


def _caused_failures(scores: Sequence[Score]) -> int:
    return sum(score.cause == "answer" for score in scores)


def reward_facts(rewards: Rewards) -> dict[str, Any]:
    """For the summary: the rewards that are only reported, their cost, and why no gain may show."""
    facts: dict[str, Any] = {"report_only": [n for n in rewards.names if n not in rewards.trained]}
    facts["spent"], facts["reward_bounds"] = rewards.usage(), rewards.bounds
    facts["truncated"] = rewards.truncated, rewards.truncated_rewarded
    if not rewards.names:
        facts["gain_reason"] = NO_REWARD
    elif not rewards.trained:
        facts["gain_reason"] = "Every reward has train=false, so each is reported alone."
    return facts


@torch.no_grad()
def perplexity(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    """exp of the mean, over the data's good answers, of their mean token NLL."""
    gold = [replace(e, completions=[c for c in e.completions if c.is_good]) for e in examples]
    try:
        rows = [row for group in tokenize(policy.codec, gold).groups for row in group.split()]
    except TemplateRefusal as error:  # These answers may be no part of the training.
        log.warning("Perplexity is not measured. %s", error)
        return {}
    scored = zip(policy.logprobs(rows), (sum(row.loss_mask) for row in rows), strict=True)
    means = [logprobs.sum().item() / tokens for logprobs, tokens in scored if tokens]
    return {"perplexity": math.exp(min(-fmean(means), 700))} if means else {}


@torch.no_grad()
def _exact_kl(policy: Policy, reference: UseReference, groups: Sequence[Group]) -> list[float]:
    """For each answer, KL(policy ‖ reference) over the vocabulary, summed over its positions."""

    def totals(batch: list[Group]) -> list[float]:
        with reference() as frozen:
            states = frozen.states(batch)
        kl = policy.score(batch, reference=states).kl
        assert kl is not None
        return kl.sum(-1).tolist()

    with reference():  # Loading it takes all processes, so it comes before the work is divided.
        pass
    return policy.map(groups, totals, in_step=True)
