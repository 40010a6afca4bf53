"""Generating answers to examples."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from upweight.data.records import Answer, Example, Group
from upweight.engine.decode.sampler import SamplingParams
from upweight.models.fingerprint import fingerprint
from upweight.models.policy import Policy
from upweight.runtime.cache import Cache, digest
from upweight.runtime.progress import progress
from upweight.settings.decoding import DecodingSettings
from upweight.settings.train import TrainSettings


@dataclass(frozen=True)
class Generated:
    answer: Answer
    group: Group
    """The prompt's ids with the sampled ones."""
    stopped: bool


def decoding_for(
    policy: Policy, settings: DecodingSettings, temperature: float, samples: int
) -> SamplingParams:
    return SamplingParams(
        max_tokens=policy.codec.settings.max_completion_tokens,
        temperature=temperature,
        samples=samples,
        top_k=settings.top_k,
        top_p=settings.top_p,
        repetition_penalty=settings.repetition_penalty,
        beams=settings.beams,
        stop=tuple(settings.stop),
    )


def rollout_decoding(policy: Policy, settings: TrainSettings) -> SamplingParams:
    """For answers that will be trained on."""
    decoding = decoding_for(policy, settings, settings.temperature, settings.samples or 1)
    return replace(decoding, beams=1, repetition_penalty=1.0)


def as_answer(policy: Policy, example: Example, ids: Sequence[int], stop: Sequence[str]) -> Answer:
    text = policy.text(ids, stop)
    return Answer(
        example.prompt, text, example.columns, example.gold, ids, example.images, example.context
    )


def generate_answers(
    policy: Policy,
    examples: Sequence[Example],
    decoding: SamplingParams,
    seed: int,
    cache: Cache | None = None,
    first: int = 0,
) -> list[Generated]:
    """`decoding.samples` answers for each example in turn. Draws are keyed on the seed and the
    example's place, counted from `first`, so two models answer with the same random numbers.
    """
    prompts = [policy.codec.prompt_ids(example) for example in examples]

    def sample(places: Sequence[int]) -> list[list[tuple[list[int], bool]]]:
        keys = [(seed, first + place) for place in places]
        with progress("Generating", len(places)) as advance:
            groups = policy.sample([prompts[p] for p in places], keys, decoding, advance=advance)
        return [[(row.ids, row.stopped) for row in rows] for rows in groups]

    places = range(len(examples))
    if cache is None:
        sampled = sample(places)
    else:
        stop_ids = sorted(policy.codec.stop_ids)
        setup = digest("answers", fingerprint(policy), asdict(decoding), stop_ids, seed, first)
        sampled = cache.fetch(places, lambda place: digest(setup, place, prompts[place]), sample)
    return [
        Generated(as_answer(policy, example, ids, decoding.stop), Group(prompt, [ids]), stopped)
        for example, prompt, rows in zip(examples, prompts, sampled, strict=True)
        for ids, stopped in rows
    ]
