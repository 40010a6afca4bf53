"""Add rewards to a file of answers."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import xxhash

from upweight.commands.announce import announce_spending
from upweight.commands.inputs import rewards_for
from upweight.data.reading.dataset import ParsedRow, stream
from upweight.errors import UserError
from upweight.rewards.catalog import check_rewards
from upweight.rewards.total import Rewards, Score
from upweight.runtime.cache import Cache, digest
from upweight.runtime.files import json_line, require_unused, writing
from upweight.runtime.locks import locked
from upweight.runtime.processes import entered_by_first, gather, together
from upweight.runtime.progress import progress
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
    # The partial file is named by this key, so only the same job ever continues it.
    key = digest(FORMAT_VERSION, data_hash, rewards.fingerprint)[:16]
    with entered_by_first(_continuing(out, key)) as opened:
        file, done = opened or (None, 0)
        done = gather(done)[0]
        records = islice(stream(settings.data, settings), done, None)
        with progress("Scoring", rows, done) as advance:
            while chunk := list(islice(records, CHUNK_ROWS)):
                lines = _score_chunk(chunk, rewards)
                rewards.require_healthy()
                if file:
                    file.write(lines)
                    file.flush()
                advance(len(chunk))
    announce_spending(rewards.usage())
    if rewards.failures:
        message = "A reward failed on %d of %d answers, and is null there."
        log.warning(message, rewards.failures, rewards.calls)
    log.info("Wrote %d scored rows to %s.", rows, out)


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
        contents.update(_line(record, [Score(None, {})] * answers))
    if unanswered == rows:
        raise UserError(
            f"{settings.data} has no answer to score. Name their column with --completion-column, "
            "or write answers first with `upweight generate`."
        )
    if unanswered:
        log.warning("Rows without an answer, whose reward is null: %d.", unanswered)
    return rows, contents.hexdigest()


def _score_chunk(records: Sequence[ParsedRow], rewards: Rewards) -> bytes:
    scores = iter(rewards.score([answer for record in records for answer in record.answers]))
    return b"".join(
        _line(record, list(islice(scores, len(record.example.completions)))) for record in records
    )


def _line(record: ParsedRow, scores: Sequence[Score]) -> bytes:
    row = record.with_rewards(
        [s.total for s in scores],
        [s.components for s in scores],
        [s.sentence_rewards for s in scores],
    )
    return json_line(row).encode()


@contextmanager
def _continuing(out: Path, key: str) -> Iterator[tuple[BinaryIO, int]]:
    """Yield this job's unfinished file and its number of rows. It becomes `out` on success."""
    partial = out.with_name(f"{out.name}.{key}.partial")
    lock = out.with_name(f".{out.name}.lock")
    with locked(lock, f"Another process is writing {out}. Wait, or change --out."):
        require_unused(out)
        for other in set(out.parent.glob(f"{glob.escape(out.name)}.*.partial")) - {partial}:
            log.warning("Not continuing %s, which had other data or rewards.", other)
        try:
            with writing(out), partial.open("a+b") as file:
                file.seek(0)
                done, size = _whole_rows(file)
                file.truncate(size)
                if done:
                    log.info("Continuing after %d rows that are already scored.", done)
                yield file, done
                os.fsync(file.fileno())
            require_unused(out)
            partial.replace(out)
        finally:
            if partial.exists() and not partial.stat().st_size:
                partial.unlink()
    lock.unlink(missing_ok=True)  # Safe once `out` exists: a later holder stops at once.


def _whole_rows(lines: Iterable[bytes]) -> tuple[int, int]:
    """The count and the size in bytes of the rows before the first torn one."""
    rows = size = 0
    for line in lines:
        if not line.endswith(b"}\n") or b"\0" in line:
            break
        rows, size = rows + 1, size + len(line)
    return rows, size
