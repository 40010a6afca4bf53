"""Add rewards to a file of answers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

import xxhash

from upweight.commands.announce import announce_spending
from upweight.commands.inputs import rewards_for
from upweight.data.reading.dataset import ParsedRow, stream
from upweight.errors import UserError
from upweight.rewards.base import Score
from upweight.rewards.catalog import check_rewards
from upweight.rewards.total import Rewards
from upweight.runtime.cache import Cache, digest
from upweight.runtime.files import json_line, new_text_file, require_unused
from upweight.runtime.processes import entered_by_first, together
from upweight.runtime.progress import progress
from upweight.runtime.terminal import counted
from upweight.runtime.unfinished import unfinished_work
from upweight.settings.rewards import NEEDS_GOLD, ScoreSettings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHUNK_ROWS = 128


def score(settings: ScoreSettings) -> Path:
    """Write the data's rows with their rewards. `out` appears only once it is complete."""
    out = Path(settings.out).expanduser()
    with together(settings.device):
        _score(_without_self_comparison(settings), out)
    return out


def _score(settings: ScoreSettings, out: Path) -> None:
    require_unused(out)
    if not any(spec.train for spec in settings.reward):
        raise UserError("There is nothing to sum. Give at least one --reward without train=false.")
    check_rewards(settings.reward)
    rows, data_hash = _validate_data(settings)
    examples = (record.example for record in stream(settings.data, settings))
    rewards = rewards_for(settings, examples, Cache(settings.cache_dir), settings.device)
    job = digest(FORMAT_VERSION, data_hash, rewards.fingerprint)
    with (
        unfinished_work(out) as kept,
        entered_by_first(new_text_file(out)) as file,
        progress("Scoring", rows) as advance,
    ):
        for number, chunk in enumerate(_chunks(stream(settings.data, settings))):
            lines = _scored_lines(chunk, rewards, kept, digest(job, number))
            if file:
                file.writelines(lines)
            advance(len(chunk))
    announce_spending(rewards.usage())
    if rewards.failures:
        among = counted(rewards.calls, "answer")
        log.warning("A reward failed on %d of %s, and is null there.", rewards.failures, among)
    log.info("Wrote %s to %s.", counted(rows, "scored row"), out)


def _without_self_comparison(settings: ScoreSettings) -> ScoreSettings:
    """Without `column`, the right answer would be the very answer that is scored."""
    circular = [spec for spec in settings.reward if spec.kind in NEEDS_GOLD and not spec.column]
    for spec in circular:
        problem = f"{spec.kind} would compare each answer with itself"
        if spec.train:
            raise UserError(
                f"{problem}. Name the column of right answers: --reward {spec.kind},column=NAME"
            )
        log.warning("%s, so it is left out.", problem)
    return settings.model_copy(update={"reward": [s for s in settings.reward if s not in circular]})


def _validate_data(settings: ScoreSettings) -> tuple[int, str]:
    """The count of rows and a hash of them. A broken line is found before any model loads."""
    rows, unanswered, contents = 0, 0, xxhash.xxh3_128()
    for record in stream(settings.data, settings):
        answers = len(record.example.completions)
        rows, unanswered = rows + 1, unanswered + (not answers)
        contents.update(ascii(record.example).encode())
        contents.update(_line(record, [Score(None, {})] * answers).encode())
    if unanswered == rows:
        raise UserError(
            f"{settings.data} has no answer to score. Name their column with --completion-column, "
            "or write answers first with `upweight generate`."
        )
    if unanswered:
        log.warning("Rows without an answer, whose reward is null: %d.", unanswered)
    return rows, contents.hexdigest()


def _chunks(records: Iterable[ParsedRow]) -> Iterator[list[ParsedRow]]:
    """A prompt's adjacent rows stay together if they fit, since a reward may compare them."""
    chunk: list[ParsedRow] = []
    for _, rows in groupby(records, lambda record: record.example.key):
        while some := list(islice(rows, CHUNK_ROWS)):
            if len(chunk) + len(some) > CHUNK_ROWS:
                yield chunk
                chunk = []
            chunk += some
    yield chunk


def _scored_lines(
    records: Sequence[ParsedRow], rewards: Rewards, kept: Cache, key: str
) -> list[str]:
    """An interrupted command's lines are reused, except for prompts on which a reward failed."""
    lines, failed = kept.read([key]).get(key, ([""] * len(records), range(len(records))))
    again = {records[place].example.key for place in failed}
    places = [place for place, record in enumerate(records) if record.example.key in again]
    if not places:
        return lines
    scores, failed = iter(rewards.score([a for p in places for a in records[p].answers])), []
    for place in places:
        own = list(islice(scores, len(records[place].example.completions)))
        lines[place] = _line(records[place], own)
        if any(None in score.components.values() for score in own):
            failed.append(place)
    kept.write({key: (lines, failed)})
    rewards.require_healthy()
    return lines


def _line(record: ParsedRow, scores: Sequence[Score]) -> str:
    row = record.with_rewards(
        [s.total for s in scores],
        [s.components for s in scores],
        [s.sentence_rewards for s in scores],
    )
    return json_line(row)
