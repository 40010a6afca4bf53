"""Which judge to ask, and how much to ask of it."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from upweight.errors import UserError
from upweight.runtime.keys import holds_key
from upweight.runtime.text import read_text
from upweight.settings.base import Data, JsonLinesFile, Location, anchored
from upweight.settings.data import ReadSettings
from upweight.settings.prompts import TemplateSettings

KEY_VARIABLE = "UPWEIGHT_JUDGE_KEY"
USUAL_RETRIES = 4
PERSON = "me"
"""As `compare`'s judge: whoever is at the terminal."""
RUBRICS = ("quality", "ares", "pairwise", "correction")

Backend = Literal["http", "hf", "folder"]


def backend_of(judge: str) -> tuple[Backend, str]:
    """The kind of judge in URL, hf:MODEL or folder:DIR, and its address, model or folder."""
    judge = judge.removeprefix("judge:")
    kind, _, place = judge.partition(":")
    if place and kind in ("hf", "folder"):
        return "hf" if kind == "hf" else "folder", place
    # No message repeats the address, which may hold a secret.
    try:
        url = urlsplit(judge)
        is_server = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_server = False
    if not is_server:
        raise ValueError("a judge is a URL as in http://localhost:8000/v1, hf:MODEL or folder:DIR.")
    if may_hold_secret(judge):
        raise ValueError(
            "a judge's URL is saved and logged, so it may hold no password, key or query. "
            f"Put the key in the environment variable {KEY_VARIABLE}."
        )
    return "http", judge.rstrip("/")


def may_hold_secret(address: str) -> bool:
    url = urlsplit(address)
    return bool("@" in address or url.query or url.fragment or holds_key(url.path))


def anchored_judge(judge: str) -> str:
    """The same judge from any folder."""
    kind, place = backend_of(judge)
    if kind == "folder":
        return f"folder:{Path(place).expanduser().absolute()}"
    return f"hf:{anchored(place)}" if kind == "hf" else place


def _checked(judge: str) -> str:
    backend_of(judge)
    return judge


def _checked_or_person(judge: str) -> str:
    return judge if judge == PERSON else _checked(judge)


def _as_text(rubric: str) -> str:
    """A file is read now, so that a run no longer depends on it."""
    looks_like_path = re.fullmatch(r"[!-~]+|.*\S\.(txt|md)", rubric)
    if rubric in RUBRICS or not (looks_like_path or os.path.isfile(rubric)):  # noqa: PTH113 (never raises)
        return rubric
    try:
        text = read_text(Path(rubric).expanduser()).strip()
    except UserError as error:
        known = ", ".join(RUBRICS)
        raise ValueError(f"give a text, a UTF-8 file or one of {known}. {error}") from None
    if not text:
        raise ValueError(f"{rubric} is empty. Write what the judge should look for.")
    return text + "\n"


JudgeAddress = Annotated[Location, AfterValidator(_checked)]
RubricText = Annotated[Location, AfterValidator(_as_text)]


class JudgeSettings(TemplateSettings):
    """The limits on calls to a judge."""

    judge_model: str | None = None
    """The name of the model to ask a judge's server for."""
    judge_concurrency: PositiveInt = 8
    """The most calls that wait on a server at once."""
    judge_timeout: PositiveFloat | None = None
    """Seconds to wait. Default: 120 for a server's reply, a day for a hand-off folder's round."""
    judge_retries: NonNegativeInt = USUAL_RETRIES
    """How often to repeat a call that got no reply. Unless lowered, a rate limit gets 10."""
    judge_reply_tokens: PositiveInt | None = None
    """The most tokens that a server may write in one reply. Default: the server's limit."""
    judge_max_calls: NonNegativeInt | None = None
    """Stop once a judge has answered this many calls. Cached replies are free."""
    judge_max_tokens: NonNegativeInt | None = None
    """Stop once a judge has read and written this many tokens."""

    @property
    def judge_ledgers(self) -> Path | None:
        """The folder that keeps count of what judges spend, for a command that can resume."""
        return None


class JudgingCommand(JudgeSettings):
    """What the commands that ask a judge share."""

    cache_dir: Location | None = None
    """Where to keep replies. Default: ~/.cache/upweight."""
    device: str = "auto"
    """For a local judge: cpu, cuda, cuda:1, mps... auto: the accelerator, if there is one."""


class CompareSettings(JudgingCommand):
    """The settings of `compare`."""

    judge: Annotated[Location, AfterValidator(_checked_or_person)] | None = None
    """Who picks the better answers, blind: me, a server's URL, hf:MODEL or folder:DIR."""
    rubric: RubricText = "pairwise"
    """What makes an answer the better one: a text, a file or a shipped rubric's name."""


class CorrectSettings(JudgingCommand, ReadSettings):
    """The settings of `correct`."""

    data: Data
    """The answers to correct, as `generate` writes them."""
    out: JsonLinesFile
    """The JSONL file to write."""
    teacher: JudgeAddress
    """Who corrects: a server's URL, hf:MODEL or folder:DIR."""
    rubric: RubricText = "correction"
    """How to correct: a text, a file or a shipped rubric's name."""
    reference_column: str | None = None
    """The column that holds the right answer, or none. Default: gold, if the data has it."""
    min_length_ratio: NonNegativeFloat = 0.5
    """A correction that is shorter than this share of the original is not used."""
    keep_repeats: bool = False
    """Leave repeated sentences in, as code and tables need."""


class WorkerSettings(JudgingCommand):
    """The settings of `judge`."""

    folder: Location
    """The hand-off folder."""
    judge: JudgeAddress | None = None
    """Who replies: a server's URL or hf:MODEL. Default: you, in the terminal."""
    watch: bool = False
    """Keep waiting for new rounds, until interrupted."""
