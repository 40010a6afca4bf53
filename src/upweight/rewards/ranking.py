"""A judge that scores a prompt's answers against each other, in one call."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from upweight.data.prompt_templates import plain_text
from upweight.data.records import Answer
from upweight.judges.context import request_about
from upweight.judges.judge import Judge
from upweight.rewards.base import Failure, by_prompt
from upweight.rewards.texts import bare_answer
from upweight.runtime.cache import digest

_TIE = 0.5


def ranked(
    judge: Judge, rubric: str, column: str | None, answers: Sequence[Answer]
) -> list[float | Failure]:
    """For each answer, the share of its prompt's other answers that it beats. A tie counts half."""
    texts, results = list(map(_shown, answers)), list[float | Failure]([_TIE] * len(answers))
    groups, requests = [], []
    for group in by_prompt(answers):
        first, distinct = answers[group[0]], sorted({texts[place] for place in group})
        if len(distinct) > 1:
            asked = replace(first, prompt=first.episode["prompt"]) if first.episode else first
            # Judges favour a position. The order follows no model, and the same call is cached.
            seed = digest(asked.prompt, distinct)
            order = sorted(distinct, key=lambda text: digest(seed, text))
            groups.append(group)
            requests.append(request_about(asked, "ranking", rubric, order, column))
    for group, request, reply in zip(groups, requests, judge(requests), strict=True):
        score = dict(zip(request.texts, reply.scores, strict=False))
        for place in group:
            if reply.failure:  # No one answer is to blame.
                results[place] = Failure(reply.failure, "outage")
                continue
            leads = (score[texts[place]] - score[texts[other]] for other in group if other != place)
            results[place] = fmean(float(lead > 0) if lead else _TIE for lead in leads)
    return results


def _shown(answer: Answer) -> str:
    if answer.episode:
        return plain_text(answer.episode["turns"]).removesuffix("Assistant:").strip()
    return bare_answer(answer.text)
