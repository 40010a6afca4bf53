"""The other models that read a policy's answers in training: a teacher, reference or critic."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.errors import UserError
from upweight.models.build import build_auxiliary
from upweight.models.policy import Policy
from upweight.settings.train import TrainSettings

log = logging.getLogger(__name__)


def load_companion(policy: Policy, settings: TrainSettings, name: str) -> Policy:
    """A teacher or a reference, whose end tokens count as the policy's."""
    other = build_auxiliary(policy, settings.with_model(name))
    # A configuration may name an end that its tokenizer lacks.
    size = len(policy.tokenizer)
    own, its = ({token for token in one.codec.stop_ids if token < size} for one in (policy, other))
    if own != its or policy.tokenizer.eos_token_id != other.tokenizer.eos_token_id:
        log.info("%s has other end tokens than the model, so all count as one.", name)
        ends, foreign = tuple(sorted(own)), tuple(sorted(its - own))
        other.alignment = replace(other.alignment, ends=ends, foreign_ends=foreign)
    return other


def require_positions(
    policy: Policy, others: Mapping[str, Policy], settings: TrainSettings, splits: Splits
) -> None:
    """`others` are by the setting that names them. Each must fit whatever the policy writes."""
    own = _context(policy)
    if not (short := {key: _context(one) for key, one in others.items() if _context(one) < own}):
        return
    key = min(short, key=short.__getitem__)
    prompt, answer = _longest(policy.codec, settings, splits)
    if short[key] < (needed := min(policy.positions(prompt, answer), own)):
        limit = "episode" if settings.has_episodes else "completion"
        raise UserError(
            f"--{key} takes {short[key]} positions, but a prompt of {prompt} tokens with an answer "
            f"of {answer} needs {needed}. Lower --max-prompt-tokens or --max-{limit}-tokens, or "
            f"choose another --{key}."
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
