"""ScienceQA: multiple-choice questions with images, lectures and worked solutions."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase

import xxhash

from upweight.errors import UserError
from upweight.runtime.terminal import counted, inflected
from upweight.tasks import scienceqa_formats as formats
from upweight.tasks.source import SourceRow, Split, TaskSource, split_named
from upweight.tasks.splitting import split_afresh
from upweight.tasks.task import Converted, Dropped, PreparedRow

log = logging.getLogger(__name__)

_PREDICTIONS = re.compile(r"predictions_ans_(train|eval|test)\.json")
_LAST_LOWER_GRADE = 6


def convert(source: TaskSource, usual_format: str) -> Converted:
    options, file = source.options, _problems_file(source)
    layout = options.format or usual_format
    if options.rationales and "G" not in layout:
        raise UserError(f"{layout} would ignore --rationales. Use a --format with G: QCMG-A.")
    problems = _problems(source.document(file))
    members = _members(source, file.parent, problems)
    # Of a problem in two splits, the held-out one comes last, and stays.
    splits = {pid: split for split, pids in members.items() for pid in pids}
    pictures = _pictures(file.parent, {pid: problems[pid] for pid in splits})
    digests = {pid: _digest(picture, problems[pid]) for pid, picture in pictures.items()}
    if options.resplit:
        traits = {pid: _traits(problems[pid], digests.get(pid)) for pid in splits}
        splits = split_afresh(traits, set(pictures), source.seed)
    captions, rationales = _captions(source, file.parent), _rationales(source, members)

    for pid, record in problems.items():
        if pid not in splits:
            yield Dropped("in none of the chosen splits")
        elif options.rationales and pid not in rationales:
            yield Dropped("no rationale was generated for it")
        else:
            problem = _problem(record, captions.get(pid, ""), options.literal_newlines)
            problem = replace(problem, rationale=rationales.get(pid))
            image_id = pid if record.text("image") else None
            values = {
                "prompt": formats.prompt(problem, layout),
                "completion": formats.target(problem, layout),
                "pid": pid,
                "image": str(pictures[pid]) if pid in pictures else None,
                "image_id": image_id,
                "right_answer": problem.options[problem.answer],
                **_categories(record),
            }
            yield PreparedRow(values, splits[pid], picture=digests.get(pid) or image_id or "")


def _problems_file(source: TaskSource) -> Path:
    named = Path(source.location).expanduser()
    for file in (named, named / "problems.json"):
        if file.is_file():
            return file
    if nested := source.files("problems.json"):
        return nested[0]
    raise UserError(f"{source.location} holds no problems.json. Name ScienceQA's own folder.")


def _problems(document: SourceRow) -> dict[str, SourceRow]:
    return {
        pid: replace(document.child(pid), where=f"{document.where}, problem {pid}")
        for pid in document.values
    }


def _members(
    source: TaskSource, folder: Path, problems: Mapping[str, SourceRow]
) -> dict[Split, list[str]]:
    """The problems of train, val and test, in the order of pid_splits.json."""
    listed: dict[str, list[str]] = {}
    if (file := folder / "pid_splits.json").is_file():
        document = source.document(file)
        listed = {name: list(map(str, document.items(name, object))) for name in document.values}
    if not any(pid in problems for pids in listed.values() for pid in pids):
        listed = {"train": [], "val": [], "test": []}
        for pid, record in problems.items():
            listed[split_named(record.text("split")) or "train"].append(pid)
    options = source.options
    chosen: dict[Split, str] = {
        "train": options.train_split,
        "val": options.val_split,
        "test": options.test_split,
    }
    for split, name in chosen.items():
        if name not in listed:
            raise UserError(f"--{split}-split: no split {name!r}. There are: {', '.join(listed)}.")
    return {split: [p for p in listed[name] if p in problems] for split, name in chosen.items()}


def _pictures(folder: Path, problems: Mapping[str, SourceRow]) -> dict[str, Path]:
    named = {
        pid: Path(os.path.abspath(folder), "images", record.text("split"), pid, name)  # noqa: PTH100
        for pid, record in problems.items()
        if (name := record.text("image"))
    }
    found = {pid: path for pid, path in named.items() if path.is_file()}
    if absent := [pid for pid in named if pid not in found]:
        log.warning(
            f"{len(absent):,} of {counted(len(named), 'image')} "
            f"{inflected(len(absent), 'has', 'have')} no file, such as problem {absent[0]}'s "
            f"({named[absent[0]]}). Those problems keep their caption, and an image_id for "
            "stored features."
        )
    return found


def _digest(picture: Path, record: SourceRow) -> str:
    try:
        return xxhash.xxh3_128_hexdigest(picture.read_bytes())
    except OSError as error:
        raise record.error(f"cannot read {picture} ({error.strerror})") from None


def _traits(record: SourceRow, picture: str | None) -> list[str]:
    """Problems come from templates. Those that share one of these give each other away."""
    texts = [" ".join(record.text(name).lower().split()) for name in ("question", "solution")]
    return [trait for trait in (*texts, picture) if trait]


def _captions(source: TaskSource, folder: Path) -> dict[str, str]:
    named = source.options.captions
    file = Path(named).expanduser() if named else folder / "captions.json"
    if named == "none" or not (named or file.is_file()):
        return {}
    captions = source.document(file).child("captions")
    return {pid: captions.text(pid) for pid in captions.values}


def _rationales(source: TaskSource, members: Mapping[Split, Sequence[str]]) -> dict[str, str]:
    files = [Path(name).expanduser() for name in source.options.rationales]
    return {pid: text for file in files for pid, text in _generated(source, file, members)}


def _generated(
    source: TaskSource, file: Path, members: Mapping[Split, Sequence[str]]
) -> Iterator[tuple[str, str]]:
    if file.is_dir():
        if not (inside := sorted(f for f in file.iterdir() if _PREDICTIONS.fullmatch(f.name))):
            raise UserError(
                f"--rationales: {file} holds no predictions_ans_*.json. Name the files."
            )
        for each in inside:
            yield from _generated(source, each, members)
    elif published := _PREDICTIONS.fullmatch(file.name):
        split = split_named(published[1]) or "val"
        texts, pids = source.document(file).items("preds", str), members[split]
        if len(texts) != len(pids):
            raise UserError(
                f"{file} holds {counted(len(texts), 'rationale')} for "
                f"{counted(len(pids), 'problem')}. They are matched by order, so name the split "
                f"that they were made for with --{split}-split."
            )
        yield from zip(pids, texts, strict=True)
    else:
        yield from ((row.text("pid"), row.text("completion")) for row in source.read(file))


def _problem(record: SourceRow, caption: str, literal_newlines: bool) -> formats.Problem:
    choices, answer = record.items("choices", str), record.number("answer")
    if answer not in range(len(choices)) or len(choices) > len(ascii_uppercase):
        among = counted(len(choices), "choice")
        raise record.error(f"'answer' is {answer:g}, which is no index of {among}")
    newline = r"\n" if literal_newlines else " "
    return formats.Problem(
        question=record.text("question"),
        context=f"{record.text('hint')} {caption}",
        choices=choices,
        answer=int(answer),
        lecture=record.text("lecture").replace("\n", newline),
        solution=record.text("solution").replace("\n", newline),
    )


def _categories(record: SourceRow) -> dict[str, str | list[str]]:
    """The columns of the published accuracy table."""
    grade = record.text("grade").removeprefix("grade")
    if not grade.isdecimal():
        raise record.error(f"'grade' must be like 'grade7', not {record.text('grade')!r}")
    return {
        "subject": record.text("subject"),
        "given": [name for name in ("hint", "image") if record.text(name)] or ["neither"],
        "grades": "grades 1 to 6" if int(grade) <= _LAST_LOWER_GRADE else "grades 7 to 12",
    }
