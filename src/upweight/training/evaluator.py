"""Generating a policy's answers to held-out prompts, with their rewards and their KL."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import torch

from upweight.data.lookup import lookup
from upweight.data.reading.episodes import episode_row, task_of
from upweight.data.records import Answer, Example, Group
from upweight.engine.sampler import SamplingParams
from upweight.evaluation.breakdown import categories_of
from upweight.evaluation.records import Output, ScoredSentence, scored_alike
from upweight.evaluation.summary import NO_REWARD
from upweight.evaluation.trained_prompts import is_among
from upweight.models.policy import Policy
from upweight.rewards.base import Score
from upweight.rewards.total import Rewards, by_unique_name
from upweight.runtime.cache import Cache, digest
from upweight.sampling.answers import Generated, generate_answers
from upweight.sampling.endpoint import Written
from upweight.sampling.episodes.answers import episode_answers
from upweight.sampling.episodes.credit import credited
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.sampling.generator import Generator
from upweight.settings.commands import EvaluateSettings
from upweight.settings.train import TrainSettings

UseReference = Callable[[], AbstractContextManager[Policy]]


class Draft(NamedTuple):
    """A generated answer before it is scored."""

    output: Output
    answer: Answer
    score: Score | None = None
    """An episode is scored at once, while its environment is still open."""


@dataclass(frozen=True)
class Evaluator:
    """Generates answers to held-out prompts, and scores them."""

    settings: TrainSettings | EvaluateSettings
    params: SamplingParams
    rewards: Rewards
    cache: Cache
    episodes: EpisodeRunner | None = None
    seen: Container[bytes] = ()
    """The ids of the prompts that the model was trained on."""
    unfinished: Cache | None = None
    """Holds finished episodes until the command has ended."""

    def scored(
        self, drafts: Sequence[Draft], start: Callable[[], Sequence[Draft]] | None
    ) -> list[Output]:
        """For a trained model, `start` gives the starting model's answers to rank against."""
        scores = self._scores(drafts, range(len(drafts)))
        self.rewards.require_healthy(_caused_failures(scores) if start else 0)
        if start:
            answers = [draft.answer for draft in drafts]
            for compare in (self.rewards.with_leads, self.rewards.with_win_rates):
                scores = compare(scores, answers, lambda: [d.answer for d in start()])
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
        kls = iter(exact_kl(policy, reference, groups) if reference and groups else ())
        seen, drafts = [is_among(example, self.seen) for example in examples], []
        for place, (output, one, n) in enumerate(zip(outputs, generated, tokens, strict=True)):
            kl, is_seen = next(kls, None) if n else None, seen[place // self.params.samples]
            output = replace(output, tokens=n, stopped=one.stopped, kl=kl, seen=is_seen)
            drafts.append(Draft(output, one.answer, scores[place] if scores else None))
        return drafts

    def drafts_of(
        self, examples: Sequence[Example], texts: Sequence[Written | None]
    ) -> list[Draft]:
        """For answers that were written elsewhere: `params.samples` for each example in turn."""
        asked = (example for example in examples for _ in range(self.params.samples))
        drafts = []
        for example, written in zip(asked, texts, strict=True):
            if written is None:
                continue
            text, is_cut = written
            parts = example.prompt, text, example.columns, example.gold
            answer = Answer(*parts, context=example.context, truncated=is_cut)
            output = replace(self._output(answer, Score(None, {})), stopped=not is_cut)
            drafts.append(Draft(output, answer))
        return drafts

    def compared(
        self, before: Sequence[Draft], after: Sequence[Draft], examples: Sequence[Example]
    ) -> dict[str, Any]:
        """For `conclude`: both models' scored answers and the data's, and how they were made.

        The two sides are scored in one call and take turns to go first, so drift favours neither.
        """
        drafts, count = [*before, *after], len(before)
        order = list(range(len(drafts)))
        if before:
            order.sort(key=lambda at: (at % count, (at % count + at // count) % 2))
        scores = self._scores(drafts, order)
        self.rewards.require_healthy(_caused_failures(scores[count:]) if before else 0)
        old, new = ([draft.answer for draft in side] for side in (before, after))
        if before:
            scores = self.rewards.with_win_rates(scores, [*old, *new], lambda: old * 2)
        if before and self.episodes:  # Each episode was scored alone, as it ended.
            scores[count:] = self.rewards.with_leads(scores[count:], new, lambda: old)
        outputs = self._with_scores(drafts, self.rewards.counted(scores, afresh=True))
        earlier, later = outputs[:count], outputs[count:]
        rewards = [f"{spec.weight:g} * {spec.name}" for spec in self.settings.reward if spec.train]
        options = asdict(self.params) | (self.episodes.limits if self.episodes else {})
        return {
            "before": earlier,
            "after": scored_alike(earlier, later),
            "gold": [] if self.episodes else self._gold(examples),
            "text_metrics": self.settings.metrics,
            "scored_by": " + ".join(sorted(rewards)),
            "is_win_rate": self.rewards.is_win_rate,
            "decoding": ", ".join(f"{name} {value}" for name, value in options.items() if value),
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

    def _gold(self, examples: Sequence[Example]) -> list[Output]:
        """The data's own answers, scored like generated ones."""
        pairs = (
            pair for one in examples for pair in zip(one.answers, one.completions, strict=True)
        )
        answers = [answer for answer, completion in pairs if not completion.rejected]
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
        """Each one's credit from the trained rewards, or else from the report-only ones."""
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
def exact_kl(policy: Policy, reference: UseReference, groups: Sequence[Group]) -> list[float]:
    """For each answer, KL(policy ‖ reference) over the vocabulary, summed over its positions."""

    def totals(batch: list[Group]) -> list[float]:
        with reference() as frozen:
            states = frozen.states(batch)
        kl = policy.score(batch, reference=states).kl
        assert kl is not None
        return kl.sum(-1).tolist()

    with reference():  # All processes must load it together, before they share out the work.
        pass
    return policy.map(groups, totals, in_step=True)
