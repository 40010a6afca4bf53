"""Generating answers to examples."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from upweight.data.records import Answer, Example, Group
from upweight.data.thinking import opens_thinking
from upweight.engine.decode.sampler import Rollout, SamplingParams
from upweight.models.fingerprint import fingerprint
from upweight.models.policy import Policy
from upweight.rollout.generator import Generator, KeyedPrompt
from upweight.runtime.cache import Cache, digest
from upweight.settings.decoding import DecodingSettings


@dataclass(frozen=True)
class Generated:
    """One generated completion, as text and as the ids that were sampled."""

    answer: Answer
    group: Group
    stopped: bool

    @classmethod
    def of(
        cls,
        policy: Policy,
        example: Example,
        prompt: Sequence[int],
        rollout: Rollout,
        stop: Sequence[str],
    ) -> "Generated":
        ids, text = rollout.ids, policy.text(rollout.ids, stop)
        prompt_end = policy.codec.decode([token for token in prompt[-16:] if token >= 0])
        answer = Answer(
            example.prompt,
            text,
            example.columns,
            example.gold,
            ids,
            example.images,
            example.context,
            truncated=not rollout.stopped,
            thinking_opened=opens_thinking(prompt_end),
        )
        masks = None if rollout.loss_mask is None else [rollout.loss_mask]
        return cls(answer, Group(prompt, [ids], masks), rollout.stopped)


def sampling_params(
    policy: Policy, settings: DecodingSettings, temperature: float, samples: int
) -> SamplingParams:
    return SamplingParams(
        max_tokens=policy.codec.settings.completion_limit,
        temperature=temperature,
        samples=samples,
        top_k=settings.top_k,
        top_p=settings.top_p,
        repetition_penalty=settings.repetition_penalty,
        beams=settings.beams,
        stop=tuple(settings.stop),
    )


def generate_answers(
    generator: Generator,
    examples: Sequence[Example],
    params: SamplingParams,
    seed: int,
    cache: Cache | None = None,
    first: int = 0,
) -> list[Generated]:
    """`params.samples` answers for each example in turn. Draws are keyed on the seed and the
    example's place, counted from `first`, so two models answer with the same random numbers.
    """
    policy = generator.policy
    prompts = [policy.codec.prompt_ids(example) for example in examples]

    def sample(places: Sequence[int]) -> list[list[tuple]]:
        generator.sync_weights()
        keyed = [KeyedPrompt(prompts[place], (seed, first + place)) for place in places]
        groups = generator.generate(keyed, params)
        return [[(one.ids, one.stopped, one.loss_mask) for one in group] for group in groups]

    places = range(len(examples))
    if cache is None:
        sampled = sample(places)
    else:
        stop_ids = sorted(policy.codec.stop_ids)
        setup = digest("answers", fingerprint(policy), asdict(params), stop_ids, seed, first)
        setup += " served" * generator.has_own_weights  # A server draws other numbers from a seed.
        sampled = cache.fetch(places, lambda place: digest(setup, place, prompts[place]), sample)
    return [
        Generated.of(policy, example, prompt, _rollout(*stored), params.stop)
        for example, prompt, group in zip(examples, prompts, sampled, strict=True)
        for stored in group
    ]


def _rollout(ids: list[int], stopped: bool, loss_mask: list[bool] | None = None) -> Rollout:
    """From a cache's entry. Older ones have no mask."""
    return Rollout(ids, stopped=stopped, loss_mask=loss_mask)
