"""A local model as a judge. Scores come from its token probabilities, so none is malformed."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from upweight.data.records import Completion, Example
from upweight.data.thinking import split_thinking
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.judges.local_prompts import WORDING_VERSION, Prompter, TooLong, levels_of
from upweight.judges.records import Deliver, Reply, Request
from upweight.models.build import build_policy
from upweight.models.fingerprint import fingerprint
from upweight.models.storage.source import ModelSource
from upweight.runtime.cache import digest
from upweight.settings.model import ModelSettings
from upweight.settings.prompts import PromptSettings

REQUESTS_AT_ONCE = 32
USUAL_CONTEXT = 8192
LABEL_ROOM = 8

Asked = tuple[Request, list[Sequence[int]]]
"""A request with its prompts: one for each score, or one for a correction."""


class LocalBackend:
    """Judges with a transformers model in this process."""

    def __init__(
        self, settings: ModelSettings, max_tokens: int | None, template_kwargs: Mapping[str, Any]
    ) -> None:
        source = ModelSource.find(settings)
        is_chat = not source.config.is_encoder_decoder
        prompts = PromptSettings(chat=is_chat, chat_template_kwargs=dict(template_kwargs))
        self._policy = policy = build_policy(source, settings, prompts)
        usual = min(source.tokenizer.model_max_length, USUAL_CONTEXT)
        self._context = min(max_tokens or usual, source.context or sys.maxsize)
        self._prompter = Prompter(policy.codec, self._context)
        # What the template writes before any reply, such as an empty thinking block.
        [opening] = policy.codec.uncut([Example("?", [Completion("")])])[0].completions
        self._label_room = LABEL_ROOM + len(opening) * bool(policy.codec.decode(opening).strip())
        reading = policy.tokenizer.get_vocab(), policy.tokenizer.chat_template, template_kwargs
        self.identity = digest(WORDING_VERSION, fingerprint(policy), reading, self._context)

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        while batch := list(islice(requests, REQUESTS_AT_ONCE)):
            to_grade, to_correct = list[Asked](), list[Asked]()
            for request in batch:
                corrects = request.task == "correction"
                room = self._room(request) if corrects else self._label_room
                try:
                    prompts = self._prompter.prompts(request, room)
                except TooLong as error:
                    deliver(request, Reply(failure=str(error)))
                else:
                    (to_correct if corrects else to_grade).append((request, prompts))
            self._grade(to_grade, deliver)
            self._correct(to_correct, deliver)

    @torch.no_grad()
    def _grade(self, asked: Sequence[Asked], deliver: Deliver) -> None:
        labels = [self._labels(request) for request, _ in asked]
        groups = [
            (prompt, list(spellings))
            for (_, prompts), spellings in zip(asked, labels, strict=True)
            for prompt in prompts
        ]
        logprobs = (float(tokens.sum()) for tokens in self._policy.logprobs(groups))
        for (request, prompts), spellings in zip(asked, labels, strict=True):
            scores = [expectation(spellings, [*islice(logprobs, len(spellings))]) for _ in prompts]
            failure = None if all(map(math.isfinite, scores)) else "gave no finite probabilities"
            deliver(request, Reply(scores, failure=failure, tokens=sum(map(len, prompts))))

    def _labels(self, request: Request) -> dict[tuple[int, ...], float]:
        """The tokens of each level's label, with and without a capital, and the level's score."""
        spelt = [
            (spelling, level.score)
            for level in levels_of(request)
            for spelling in (level.label, level.label.capitalize())
        ]
        [group] = self._policy.codec.uncut([Example("?", [Completion(s) for s, _ in spelt])])
        own = {level.label for level in levels_of(request)}
        labels: dict[tuple[int, ...], float] = {}
        for ids, (spelling, score) in zip(group.completions, spelt, strict=True):
            if spelling not in own and self._policy.tokenizer.unk_token_id in ids[:-1]:
                continue
            if labels.setdefault(tuple(ids[:-1]), score) != score:
                raise UserError(
                    f"The judge cannot tell the level {spelling!r} from another. "
                    "Give each level of the rubric a word of its own that the model can spell."
                )
        return labels

    def _room(self, request: Request) -> int:
        """The tokens that a correction may take."""
        original = self._policy.tokenizer(request.texts[0], verbose=False)["input_ids"]
        return min(self._context, 32 + len(original) * 3 // 2)

    def _correct(self, asked: Sequence[Asked], deliver: Deliver) -> None:
        shares_context = not self._policy.codec.encoder_decoder
        waiting = sorted(asked, key=lambda pair: -self._room(pair[0]))
        while waiting:
            # Those that fit the context beside the longest correction are decoded with it.
            room = self._room(waiting[0][0])
            fits = [not shares_context or len(ids) + room <= self._context for _, [ids] in waiting]
            batch = [pair for pair, fit in zip(waiting, fits, strict=True) if fit]
            waiting = [pair for pair, fit in zip(waiting, fits, strict=True) if not fit]
            prompts = [prompt for _, [prompt] in batch]
            samples = self._policy.sample(prompts, [[0]] * len(batch), SamplingParams(room))
            for (request, [prompt]), [sample] in zip(batch, samples, strict=True):
                failure = None
                _, text, unclosed = split_thinking(self._policy.codec.decode(sample.ids))
                if unclosed or not sample.stopped or len(sample.ids) > self._room(request):
                    failure = "did not finish its correction"
                elif self._policy.tokenizer.unk_token_id in sample.ids[:-1]:
                    failure = "could not spell its correction"
                tokens = len(prompt) + len(sample.ids)
                deliver(request, Reply((), "" if failure else text, failure, tokens))


def expectation(labels: dict[tuple[int, ...], float], logprobs: Sequence[float]) -> float:
    """The mean score, given that the reply begins with one of the labels."""
    top = max(logprobs)
    weights = {ids: math.exp(logprob - top) for ids, logprob in zip(labels, logprobs, strict=True)}
    # A reply that begins with 10 also begins with 1, and must not count for both.
    for ids in sorted(weights, key=len, reverse=True):
        longer = (w for other, w in weights.items() if other != ids and other[: len(ids)] == ids)
        weights[ids] = max(weights[ids] - sum(longer), 0.0)
    return sum(labels[ids] * weight for ids, weight in weights.items()) / sum(weights.values())
