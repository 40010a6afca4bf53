"""`generate`: a model's answers to a file of prompts."""

import json
import logging
from pathlib import Path

from upweight.data.reading import stream
from upweight.data.rows import jsonable
from upweight.errors import UserError
from upweight.files import atomic, require_unused
from upweight.models.answers import Generated, decoding_for, generate_answers
from upweight.models.loading import build_policy
from upweight.models.source import Source
from upweight.pipelines.splits import held_out_split
from upweight.settings.commands import GenerateSettings

_PROMPTS_AT_ONCE = 2048

log = logging.getLogger(__name__)


def generate(settings: GenerateSettings) -> Path:
    """Write a JSON line for each answer, in the order of the input's rows."""
    out = Path(settings.out).expanduser()
    if out.is_dir() or out.suffix.lower() in {".csv", ".tsv", ".parquet", ".gz"}:
        raise UserError(f"Answers are written as JSON lines. Give --out a .jsonl file, not {out}.")
    require_unused(out)
    records = stream(settings.data, settings, held_out_split(settings.data))
    examples = [record.example for record in records]
    policy = build_policy(Source.find(settings), settings, settings)
    decoding = decoding_for(policy, settings, settings.sampling_temperature, settings.samples)
    with atomic(out) as scratch, scratch.open("w", encoding="utf-8") as file:
        for first in range(0, len(examples), _PROMPTS_AT_ONCE):
            chunk = examples[first : first + _PROMPTS_AT_ONCE]
            generated = generate_answers(policy, chunk, decoding, settings.seed, first=first)
            file.writelines(map(_line, generated))
    log.info("Wrote %d answers to %s.", len(examples) * settings.samples, out)
    return out


def _line(generated: Generated) -> str:
    answer = generated.answer
    own = {"prompt": answer.prompt, "completion": answer.text}
    row = own | dict(answer.columns) | own | ({"gold": answer.gold} if answer.gold else {})
    text = json.dumps(jsonable(row), ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode() + "\n"  # escapes lone surrogates
