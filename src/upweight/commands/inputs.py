"""What several commands do with their inputs before a model loads."""

import logging
from collections.abc import Iterable, Sequence
from textwrap import shorten
from typing import Any

from upweight.data.lookup import has_column, lookup
from upweight.data.prompt_templates import template_columns, wrap
from upweight.data.reading.locations import has_split
from upweight.data.records import Example, Message
from upweight.errors import UserError
from upweight.rewards.total import Rewards, load_rewards
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.runtime.files import expanded
from upweight.settings.base import Data, Settings
from upweight.settings.commands import TypedPromptSettings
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


def absolute_outputs(settings: Settings) -> dict[str, Any]:
    """For a command that writes while users' code runs, which may change the working folder."""
    places = {key: getattr(settings, key, None) for key in ("out", "cache_dir")}
    return {key: str(expanded(place).absolute()) for key, place in places.items() if place}


def require_columns(
    examples: Sequence[Example],
    template: str | None = None,
    knowledge: str | None = None,
    breakdown: Sequence[str] = (),
) -> None:
    """Refuse data that lacks a column of --prompt-template, --knowledge-column or --breakdown."""
    for column in breakdown if examples else ():
        if not any(has_column(example.columns, column) for example in examples):
            known = ", ".join(examples[0].columns) or "none"
            raise UserError(f"--breakdown: there is no column {column!r}. Columns: {known}.")
    if template:
        for example in examples:
            wrap(example, template, eos="")
    if knowledge and examples:
        if any(isinstance(lookup(example.columns, knowledge), str) for example in examples):
            return
        known = ", ".join(examples[0].columns) or "none"
        raise UserError(
            f"--knowledge-column: no column {knowledge!r} holds text. Columns: {known}."
        )


def system_turns(settings: TypedPromptSettings) -> list[Message]:
    """What comes before a typed prompt. Refuses a template that needs more than the prompt."""
    template, text = settings.prompt_template or "", settings.system_prompt
    if columns := template_columns(template):
        raise UserError(
            f"The prompt template {template!r} takes {{{columns[0]}}} from a column, which a typed "
            "prompt lacks. Give a --prompt-template with that text written in."
        )
    is_plain = settings.chat is False
    if text is None and not is_plain and (text := stored_system_prompt(settings.model)):
        log.info("System prompt, as in training: %s", shorten(text, 200, placeholder=" ..."))
    return [Message(role="system", content=text)] if text else []


def rewards_for(
    settings: RewardSettings,
    train: Iterable[Example],
    cache: Cache,
    device: str,
    trainer_state: TrainerState | None = None,
) -> Rewards:
    """`train` is read only if tfidf is to be fitted on its answers."""
    needed = any(spec.kind == "tfidf" and not spec.corpus for spec in settings.reward)
    corpus = [one.text for example in train for one in example.completions] if needed else []
    return load_rewards(
        settings.reward,
        corpus=corpus,
        cache=cache,
        device=device,
        settings=settings,
        max_failures=settings.max_reward_failures,
        trainer_state=trainer_state,
    )
