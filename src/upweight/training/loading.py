"""Loading the models of a run: the policy, its generator, and any reference, teacher or critic."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.errors import UserError
from upweight.models.build import build_auxiliary, build_policy
from upweight.models.critic import Critic, CriticModelSettings
from upweight.models.policy import Policy
from upweight.models.reference import Reference
from upweight.models.storage.source import ModelSource
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.runtime.processes import on_first
from upweight.runtime.terminal import counted
from upweight.settings.serving import GeneratorSettings
from upweight.settings.train import TrainSettings
from upweight.training.checkpoints import Checkpoints
from upweight.training.generators import open_generator
from upweight.training.learner import PolicyLearner

log = logging.getLogger(__name__)


def load_learner(
    model: ModelSource,
    settings: TrainSettings,
    splits: Splits,
    cache: Cache,
    temperature: float = 1.0,
    exact_kl: bool = False,
    with_critic: bool = False,
) -> PolicyLearner:
    checkpoints, examples = Checkpoints.of_run(settings.out), splits.train
    has_begun = on_first(lambda: Run.at(settings.out).begun)
    resumed = checkpoints.weight_shapes() if has_begun else None
    if settings.samples and not settings.rounds:  # The data's own answers are not trained on.
        examples = [replace(e, completions=()) if e.completions else e for e in examples]
    policy = build_policy(model, settings, settings, settings, cache, examples, resumed)
    # Up front, since a resumed rollout's prompts hold only the ids of their images.
    for examples in splits.by_name.values():
        policy.codec.meet(examples)
    separate = None
    if settings.reference:
        separate = partial(_load_companion, policy, settings, settings.reference)
    reference, others = Reference(policy, checkpoints.weights, separate), {}
    if separate:
        with reference.active() as loaded:  # Some methods would first need it after training.
            others["reference"] = loaded
    teacher = None
    if settings.local_teacher:
        teacher = _load_companion(policy, settings, settings.local_teacher)
        others["teacher"] = teacher
    critic_settings = settings.part(CriticModelSettings)
    critic = Critic.starting_from(policy, critic_settings) if with_critic else None
    if critic:
        others["critic"] = critic.backbone
    if not has_begun:  # A run that has begun can no longer change its limits.
        _require_positions(policy, others, settings, splits)
    generator = open_generator(
        policy,
        settings.part(GeneratorSettings),
        Path(settings.out, "checkpoints", "served").expanduser(),
        critic.head if critic and critic.shared else None,
        beside_training=bool(settings.max_staleness) and settings.has_episodes,
    )
    return PolicyLearner(
        policy, reference, generator, critic, teacher, settings, temperature, exact_kl
    )


def _load_companion(policy: Policy, settings: TrainSettings, name: str) -> Policy:
    """A teacher or a reference. Its end-of-text tokens are treated as the policy's."""
    other = build_auxiliary(policy, settings.with_model(name))
    # A configuration may name an end token that its tokenizer lacks.
    size = len(policy.tokenizer)
    own, its = ({token for token in one.codec.stop_ids if token < size} for one in (policy, other))
    if own != its or policy.tokenizer.eos_token_id != other.tokenizer.eos_token_id:
        log.info("%s has other end tokens than the model, so all count as one.", name)
        ends, foreign = tuple(sorted(own)), tuple(sorted(its - own))
        other.alignment = replace(other.alignment, ends=ends, foreign_ends=foreign)
    return other


def _require_positions(
    policy: Policy, others: Mapping[str, Policy], settings: TrainSettings, splits: Splits
) -> None:
    """The context of each other model, keyed by its flag, must hold what the policy writes."""
    own = _context(policy)
    if not (short := {key: _context(one) for key, one in others.items() if _context(one) < own}):
        return
    key = min(short, key=short.__getitem__)
    prompt, answer = _longest(policy.codec, settings, splits)
    if short[key] < (needed := min(policy.positions(prompt, answer), own)):
        limit = "episode" if settings.has_episodes else "completion"
        raise UserError(
            f"--{key} takes {counted(short[key], 'position')}, but a prompt of "
            f"{counted(prompt, 'token')} with an answer of {answer:,} needs {needed:,}. "
            f"Lower --max-prompt-tokens or --max-{limit}-tokens, or choose another --{key}."
        )


def _context(policy: Policy) -> float:
    config = policy.model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or math.inf


def _longest(codec: TextCodec, settings: TrainSettings, splits: Splits) -> tuple[int, int]:
    """The tokens of the prompt and the answer that are longest together."""
    limit, prompt = codec.settings.completion_limit, 0
    if settings.has_episodes:  # An environment writes its own prompts.
        limit, prompt = settings.episode_limit(limit), codec.settings.prompt_limit
    longest = prompt, limit
    for examples in splits.by_name.values():
        for group in tokenize(codec, examples).groups:
            for row in group.sequences():
                lengths = len(row.prompt), max([limit, *map(len, row.completions)])
                longest = max(longest, lengths, key=sum)
    return longest
