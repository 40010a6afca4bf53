"""Generating answers to examples."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain

from upweight.data.records import Answer, Example, Group
from upweight.data.thinking import opens_thinking
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.models.fingerprint import fingerprint
from upweight.models.policy import Policy
from upweight.runtime import processes
from upweight.runtime.cache import Cache, digest
from upweight.runtime.progress import progress
from upweight.sampling.generator import Generator, KeyedPrompt
from upweight.settings.decoding import DecodingSettings

_SERVED_AT_ONCE = 1024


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
        ids, text = rollout.ids, policy.decoder.text(rollout.ids, stop)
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

    The `cache` gets each batch's answers as soon as they are there.
    """
    policy = generator.policy
    prompts = [policy.codec.prompt_ids(example) for example in examples]

    setup, is_synced = "", False
    if cache:
        stop_ids = sorted(policy.codec.stop_ids)
        # A server draws other random numbers from the same seed.
        draws = seed, first, generator.has_own_weights
        setup = digest("rollouts", fingerprint(policy), asdict(params), stop_ids, draws)

    def sample(places: Sequence[int]) -> list[list[tuple]]:
        nonlocal is_synced
        if not is_synced:
            generator.sync_weights()
            is_synced = True
        keyed = [KeyedPrompt(prompts[place], (seed, first + place)) for place in places]
        groups = generator.generate(keyed, params)
        return [[(one.ids, one.stopped, one.loss_mask) for one in group] for group in groups]

    keys = [digest(setup, place, prompt) for place, prompt in enumerate(prompts)]
    found = cache.read(keys) if cache else {}
    with progress("Generating", len(prompts), sum(key in found for key in keys)):
        for part in _parts(generator, prompts, params):
            if missing := [place for place in part if keys[place] not in found]:
                new = dict(zip((keys[place] for place in missing), sample(missing), strict=True))
                found |= new
                if cache:
                    cache.write(new)
    return [
        Generated.of(
            policy, example, prompt, Rollout(ids, stopped=stopped, loss_mask=mask), params.stop
        )
        for example, prompt, key in zip(examples, prompts, keys, strict=True)
        for ids, stopped, mask in found[key]
    ]


def _parts(
    generator: Generator, prompts: Sequence[Sequence[int]], params: SamplingParams
) -> list[list[int]]:
    """The prompts' indices, in parts that are cached one by one and keep the hardware busy."""
    if generator.has_own_weights:
        batches, size = [[place] for place in range(len(prompts))], _SERVED_AT_ONCE
    else:  # One plan for all processes, whose free memory may differ.
        batches = processes.gather(generator.policy.decoder.batches(prompts, params))[0]
        size = processes.count()
    return [[*chain(*batches[start : start + size])] for start in range(0, len(batches), size)]
