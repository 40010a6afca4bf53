"""What several commands do with their inputs before a model loads."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from textwrap import shorten

from upweight.data.prompt_templates import template_columns
from upweight.data.reading.locations import has_split
from upweight.data.records import Example, Message, as_messages, system_prompt_of
from upweight.errors import UserError
from upweight.rewards.catalog import check_rewards, load_rewards, with_logits
from upweight.rewards.total import Rewards
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.settings.base import Data
from upweight.settings.commands import AskSettings
from upweight.settings.rewards import RewardSettings
from upweight.settings.stored import stored_system_prompt
from upweight.trainer_state import TrainerState

log = logging.getLogger(__name__)


def warn_if_untrained(model: str) -> None:
    if (run := Run.at(model)).has_results and run.summary.get("best_step") == 0:
        log.warning("%s holds its starting model, since no checkpoint did better.", model)


def splits_to_read(source: Data, named: Sequence[str]) -> Sequence[str]:
    """The splits of a folder or hub data set that `generate` and `evaluate` read."""
    for split in named:
        if not has_split(source, split):
            raise UserError(f"{source} has no {split} split. Name a folder of splits as --data.")
    held_out = next((split for split in ("test", "val") if has_split(source, split)), "train")
    return list(dict.fromkeys(named)) or [held_out]


def system_turns(settings: AskSettings) -> list[Message]:
    """What comes before a typed prompt. Refuses a template that needs more than the prompt."""
    if columns := template_columns(template := settings.prompt_template or ""):
        raise UserError(
            f"The prompt template {template!r} takes {{{columns[0]}}} from a column, which a typed "
            "prompt lacks. Give a --prompt-template with that text written in."
        )
    return _opening(settings)


def with_system_prompt(examples: Sequence[Example], settings: AskSettings) -> Sequence[Example]:
    """A model that learnt its job under a system prompt does worse without it."""
    if any(map(system_prompt_of, examples)):
        if settings.system_prompt is not None:
            raise UserError("The data has its own system prompts. Leave out --system-prompt.")
        return examples
    if not (opening := _opening(settings)):
        return examples
    return [replace(one, prompt=[*opening, *as_messages(one.prompt)]) for one in examples]


def _opening(settings: AskSettings) -> list[Message]:
    text = settings.system_prompt
    is_plain = settings.chat is False
    if text is None and not is_plain and (text := stored_system_prompt(settings.model)):
        log.info("System prompt, as in training: %s", shorten(text, 200, placeholder=" ..."))
    return [Message(role="system", content=text)] if text else []


def rewards_for(
    settings: RewardSettings, train: Iterable[Example], cache: Cache, device: str
) -> Rewards:
    """Outside training, where no plan has chosen which rewards give logits."""
    check_rewards(settings.reward)
    settings = settings.model_copy(update={"reward": with_logits(settings.reward)})
    return load_rewards(settings, train, cache, device, TrainerState())
