"""`generate`: a model's answers to a file of prompts, or to one."""

import logging
import os
from collections.abc import Iterator, Sequence, Set
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from upweight.commands.inputs import (
    splits_to_read,
    system_turns,
    warn_if_untrained,
    with_system_prompt,
)
from upweight.data.prompt_templates import require_columns
from upweight.data.reading.answer_rows import answer_row, stale_columns
from upweight.data.reading.dataset import read_each
from upweight.data.reading.episodes import episode_row
from upweight.data.records import Answer, Example, as_messages
from upweight.data.splits import hold_out
from upweight.planning.episodes import for_episodes, with_tools
from upweight.rewards.total import Rewards
from upweight.runtime.cache import Cache
from upweight.runtime.files import json_line, new_text_file, require_unused
from upweight.runtime.processes import entered_by_first, together
from upweight.runtime.terminal import counted
from upweight.runtime.unfinished import unfinished_work
from upweight.sampling.episodes.sessions import closing_environments
from upweight.settings.commands import GenerateSettings

_PROMPTS_AT_ONCE = 2048

log = logging.getLogger(__name__)


def generate(settings: GenerateSettings) -> Path:
    """Write a JSON line for each answer, in the order of the input's rows."""
    settings = for_episodes(settings)
    out = Path(settings.out).expanduser()
    with together(settings.device), closing_environments():
        require_unused(out)
        examples = _examples(settings)
        stale = stale_columns(examples, settings.prompt_template)
        with unfinished_work(out) as kept, entered_by_first(new_text_file(out)) as file:
            for answer in _answers(examples, settings, kept):
                if file:
                    file.write(json_line(_row(answer, stale)))
        log.info("Wrote %s to %s.", counted(len(examples) * settings.samples, "answer"), out)
    return out


def generate_texts(settings: GenerateSettings) -> list[str]:
    """The answers to --prompt. Of an episode, its last turn."""
    settings = for_episodes(settings)
    with together(settings.device), closing_environments():
        answers = list(_answers(_examples(settings), settings))
    if cut := sum(answer.truncated for answer in answers):
        log.warning("%s cut off. Raise --max-completion-tokens.", counted(cut, "answer"))
    return [answer.text for answer in answers]


def _examples(settings: GenerateSettings) -> Sequence[Example]:
    if text := settings.prompt:
        opening = system_turns(settings)
        return with_tools([Example([*opening, *as_messages(text)] if opening else text)], settings)
    splits = splits_to_read(settings.data, settings.split)
    examples = [
        _asked(one) for split in splits for one in read_each(settings.data, settings, split)
    ]
    if settings.max_prompts:
        examples = hold_out(examples, settings.max_prompts, settings.seed)[1]
    require_columns(examples, settings.prompt_template)
    return with_tools(with_system_prompt(examples, settings), settings)


def _row(answer: Answer, stale: Set[str]) -> dict[str, Any]:
    if answer.episode:
        return episode_row(answer, answer.episode["reward"], stale)
    return answer_row(answer, stale=stale)


def _asked(example: Example) -> Example:
    """A conversation that ends with the user or a tool is waiting for its next answer."""
    turns = example.completions[0].turns if len(example.completions) == 1 else ()
    if not turns or turns[-1]["role"] == "assistant" or example.completions[0].episode:
        return example
    return replace(example, prompt=[*as_messages(example.prompt), *turns], completions=())


def _answers(
    examples: Sequence[Example], settings: GenerateSettings, kept: Cache | None = None
) -> Iterator[Answer]:
    # These import torch, which is slow, so errors in the data are reported first.
    from upweight.models.build import build_policy
    from upweight.models.storage.source import ModelSource
    from upweight.planning.lengths import warn_of_cut_prompts
    from upweight.planning.prompts import with_prompt_defaults
    from upweight.sampling.answers import generate_answers, sampling_params
    from upweight.sampling.episodes.answers import episode_answers
    from upweight.sampling.episodes.runner import EpisodeRunner
    from upweight.training.generators import folder_beside, open_generator

    warn_if_untrained(settings.model)
    source = ModelSource.find(settings)
    settings = with_prompt_defaults(settings, source, examples, samples=True)
    policy = build_policy(source, settings, settings)
    warn_of_cut_prompts(policy.codec, examples)
    params = sampling_params(policy, settings, settings.sampling_temperature, settings.samples)
    episodes = EpisodeRunner.of(settings, policy.codec)
    folder = folder_beside(settings.out or f"upweight-{os.getpid()}")
    with closing(open_generator(policy, settings, folder)) as generator:
        if episodes:
            how = params, settings.seed, Rewards([]), kept
            for _, generated, _ in episode_answers(episodes, generator, examples, *how):
                yield generated.answer
            return
        for first in range(0, len(examples), _PROMPTS_AT_ONCE):
            chunk = examples[first : first + _PROMPTS_AT_ONCE]
            for generated in generate_answers(generator, chunk, params, settings.seed, kept, first):
                yield generated.answer
