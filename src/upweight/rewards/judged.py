"""A judge as a reward."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.judges.context import request_about
from upweight.judges.credentials import require_unshared_key
from upweight.judges.judge import Judge, Meter, open_backend
from upweight.judges.records import Reply, Task
from upweight.judges.rubrics import Scale, rubric_text
from upweight.judges.scale_check import require_clear_scale
from upweight.rewards.base import UNIT, Failure, Reward
from upweight.rewards.ranking import ranked
from upweight.rewards.texts import bare_answer
from upweight.runtime import processes
from upweight.runtime.cache import Cache, digest
from upweight.settings.judges import backend_of
from upweight.settings.rewards import RewardSettings, RewardSpec

log = logging.getLogger(__name__)


def judge_reward(spec: RewardSpec, settings: RewardSettings, cache: Cache, device: str) -> Reward:
    settings = settings.model_copy(update={"judge_model": spec.model or settings.judge_model})
    rubric = rubric_text(spec.rubric or ("ares" if spec.sentences else "quality"))
    require_clear_scale(rubric, spec.name, higher_is_better=spec.weight >= 0)
    log.info("Reward %s is judged %s.", spec.name, Scale.of(rubric))
    judges = (backend_of(str(one.use)) for one in settings.reward if one.kind == "judge")
    require_unshared_key(place for kind, place in judges if kind == "http")
    backend = open_backend(str(spec.use), settings, device, spec.dtype, spec.max_tokens)
    folder, name = settings.judge_ledgers, digest(spec.anchored().model_dump())[:8]
    meter = Meter(settings, processes.own_file(folder / f"{name}.jsonl") if folder else None)
    judge = Judge(backend, cache, meter)
    task: Task = "sentences" if spec.sentences else "answer"

    def score(answers: Sequence[Answer]) -> list[Any]:
        texts = [
            split_sentences(answer.text) if spec.sentences else [bare_answer(answer.text)]
            for answer in answers
        ]
        requests = [
            request_about(answer, task, rubric, own, spec.column)
            for answer, own in zip(answers, texts, strict=True)
            if own
        ]
        replies = iter(judge(requests))
        return [_result(next(replies) if own else Reply(), spec.sentences) for own in texts]

    kind = backend_of(str(spec.use))[0]
    # Reading a folder's identity may write it, which only the first process may do.
    fingerprint = digest(rubric, None if kind == "folder" else backend.identity)
    has_budget = (settings.judge_max_calls, settings.judge_max_tokens) != (None, None)
    central = kind != "hf" or has_budget
    scoring = partial(ranked, judge, rubric, spec.column) if spec.rank else score
    return Reward(scoring, UNIT, fingerprint, central, usage=lambda: dict(meter.counts))


def _result(reply: Reply, by_sentence: bool) -> Any:
    if reply.failure:
        return Failure(reply.failure, "outage" if reply.is_outage else "answer")
    return {"sentences": list(reply.scores)} if by_sentence else reply.scores[0]
