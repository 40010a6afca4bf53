"""Episodes outside training: some at a time, scored while their environments live."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from pydantic import TypeAdapter

from upweight.data.records import Example
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.models.fingerprint import fingerprint
from upweight.rewards.base import Score
from upweight.rewards.total import Rewards
from upweight.runtime.cache import Cache, digest
from upweight.sampling.answers import Generated
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.sampling.generator import Generator
from upweight.settings.prompts import PromptSettings

_AT_ONCE, _AT_ONCE_ON_A_CPU = 256, 64
"""Episodes at a time. Each has an environment and a thread, and an interruption loses them."""
_SCORES = TypeAdapter(list[Score])


def episode_answers(
    runner: EpisodeRunner,
    generator: Generator,
    examples: Sequence[Example],
    params: SamplingParams,
    seed: int,
    rewards: Rewards,
    unfinished: Cache | None = None,
) -> Iterator[tuple[Example, Generated, Score]]:
    """Draws are keyed on the seed and the example's index, so two models get the same.

    Tools may answer differently next time, so episodes are cached only in `unfinished`, from
    which an interrupted command resumes.
    """
    generator.sync_weights()
    policy = generator.policy
    on_cpu = policy.hardware.device.type == "cpu" and not generator.has_own_weights
    size = max((_AT_ONCE_ON_A_CPU if on_cpu else _AT_ONCE) // params.samples, 1)
    job = ""
    if unfinished:
        setup = asdict(params), policy.codec.settings.part(PromptSettings).model_dump()
        job = digest(fingerprint(policy), runner.identity, rewards.fingerprint, setup, seed)
    for first in range(0, len(examples), size):
        some = examples[first : first + size]
        key = digest(job, first, [(one.key, ascii(one.columns), one.gold) for one in some])
        asked = [example for example in some for _ in range(params.samples)]
        if kept := unfinished and unfinished.read([key]).get(key):
            generated = map(runner.generated, asked, (Rollout(**one) for one in kept["rollouts"]))
            yield from zip(asked, generated, _SCORES.validate_python(kept["scores"]), strict=True)
            continue
        groups = runner.run(generator, some, [(seed, first + n) for n in range(len(some))], params)
        rollouts = [rollout for group in groups for rollout in group]
        answers = list(map(runner.generated, asked, rollouts))
        scores = rewards.score([one.answer for one in answers])
        runner.release(groups)
        errors = (one.episode for one in rollouts if one.episode and one.episode["error"])
        is_down = any(not episode.get("caused_error") for episode in errors)
        if unfinished and not (is_down or any(score.had_outage for score in scores)):
            stored = _SCORES.dump_python(scores, mode="json")
            unfinished.write({key: {"rollouts": list(map(asdict, rollouts)), "scores": stored}})
        yield from zip(asked, answers, scores, strict=True)
