"""`generate`: a model's answers to a file of prompts."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from upweight.commands.inputs import require_columns, splits_to_read
from upweight.data.reading.answer_rows import answer_row
from upweight.data.reading.dataset import stream
from upweight.data.records import Answer, Example
from upweight.data.splits import hold_out
from upweight.runtime.files import json_line, new_text_file, require_unused
from upweight.runtime.processes import entered_by_first, together
from upweight.settings.commands import GenerateSettings

_PROMPTS_AT_ONCE = 2048

log = logging.getLogger(__name__)


def generate(settings: GenerateSettings) -> Path:
    """Write a JSON line for each answer, in the order of the input's rows."""
    out = Path(settings.out).expanduser()
    with together(settings.device):
        require_unused(out)
        examples = _examples(settings)
        asked = (example for example in examples for _ in range(settings.samples))
        with entered_by_first(new_text_file(out)) as file:
            for example, answer in zip(asked, _answers(examples, settings), strict=True):
                if file:
                    file.write(json_line(answer_row(answer, bool(example.completions))))
        log.info("Wrote %d answers to %s.", len(examples) * settings.samples, out)
    return out


def _examples(settings: GenerateSettings) -> Sequence[Example]:
    splits = splits_to_read(settings.data, settings.split)
    records = (record for split in splits for record in stream(settings.data, settings, split))
    examples = [record.example for record in records]
    if settings.max_prompts:
        examples = hold_out(examples, settings.max_prompts, settings.seed)[1]
    require_columns(examples, settings.prompt_template)
    return examples


def _answers(examples: Sequence[Example], settings: GenerateSettings) -> Iterator[Answer]:
    # These import torch, which waits until the data has passed.
    from upweight.models.build import build_policy
    from upweight.models.storage.source import ModelSource
    from upweight.rollout.answers import generate_answers, sampling_params
    from upweight.rollout.generator import LocalGenerator

    policy = build_policy(ModelSource.find(settings), settings, settings)
    params = sampling_params(policy, settings, settings.sampling_temperature, settings.samples)
    for first in range(0, len(examples), _PROMPTS_AT_ONCE):
        chunk = examples[first : first + _PROMPTS_AT_ONCE]
        for generated in generate_answers(
            LocalGenerator(policy), chunk, params, settings.seed, first=first
        ):
            yield generated.answer
