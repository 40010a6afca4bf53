"""Rows to train, val and test: the source's own splits, with any missing one cut from train."""

import json
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from upweight.errors import UserError
from upweight.tasks.source import Split
from upweight.tasks.task import Converted, Dropped, PreparedRow

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.1
SPLITS: tuple[Split, ...] = ("train", "val", "test")
FRESH_SHARES: dict[Split, float] = {"train": 0.7, "val": 0.1, "test": 0.2}


@dataclass
class Prepared:
    """The files that `prepare` is to write, and the rows that it dropped."""

    files: dict[str, list[str]] = field(default_factory=dict)
    """JSON lines, by path within the output folder."""
    dropped: Counter[str] = field(default_factory=Counter)


def split_rows(converted: Converted, seed: int, limit: int | None = None) -> Prepared:
    prepared = Prepared()
    rows = []
    for item in converted:
        if isinstance(item, Dropped):
            prepared.dropped[item.reason] += 1
        else:
            rows.append(item)
    if not rows:
        raise UserError(f"The source has no usable rows. {_remedy(prepared)}")

    folders = defaultdict(list)
    for row in _cut_missing_splits(_fill_training_split(rows), random.Random(seed)):
        folders[row.folder].append(row)
    for folder, members in sorted(folders.items()):
        for split, kept in _deduplicate(members, prepared.dropped):
            if limit is not None and len(kept) > limit:
                prepared.dropped[_in_folder("beyond --limit", folder)] += len(kept) - limit
                kept = _sample(kept, limit, random.Random(seed))
            prepared.files[f"{folder}/{split}.jsonl".lstrip("/")] = [_line(row) for row in kept]

    if empty := [split for split in SPLITS if f"{split}.jsonl" not in prepared.files]:
        raise UserError(
            f"The source has too few rows to fill {' and '.join(empty)}. {_remedy(prepared)}"
        )
    return prepared


def split_afresh(
    traits: Mapping[str, Sequence[str]], marked: Set[str], seed: int
) -> dict[str, Split]:
    """A split for each id. Ids linked by a shared trait stay together, and the `marked` ones
    are shared out in the same proportions as the others.
    """
    groups = _linked_groups(traits)
    random.Random(seed).shuffle(groups)
    splits: dict[str, Split] = {}
    counts: Counter[tuple[bool, Split]] = Counter()
    for group in groups:
        kind = not marked.isdisjoint(group)
        fill = {split: counts[kind, split] / share for split, share in FRESH_SHARES.items()}
        emptiest = min(fill, key=fill.__getitem__)
        counts[kind, emptiest] += len(group)
        splits |= dict.fromkeys(group, emptiest)
    return splits


def _linked_groups(traits: Mapping[str, Sequence[str]]) -> list[list[str]]:
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(traits)
    first_with: dict[str, str] = {}
    for key, own in traits.items():
        for trait in own:
            linked.merge(key, first_with.setdefault(trait, key))
    return sorted(map(sorted, linked.subsets()))


def _remedy(prepared: Prepared) -> str:
    counts = [f"Dropped {count}: {reason}. " for reason, count in prepared.dropped.items()]
    return "".join(counts) + "Give the folder that holds the whole data set."


def _fill_training_split(rows: Sequence[PreparedRow]) -> list[PreparedRow]:
    """Rename splits, so that train exists, and so that a lone held-out split is the test."""
    present = {row.split or "train" for row in rows if not row.folder}
    names: dict[Split | None, Split] = {None: "train"}
    if present == {"train", "val"}:
        names["val"] = "test"
        log.info("The source has no test split, so its validation split becomes the test.")
    elif present and "train" not in present:
        donor: Split = "val" if "val" in present else "test"
        names[donor] = "train"
        log.warning(
            "The source has no training split, so its %s split is used for training. "
            "Scores will not compare with published ones.",
            donor,
        )
    return [replace(row, split=names[row.split]) if row.split in names else row for row in rows]


def _cut_missing_splits(rows: list[PreparedRow], rng: random.Random) -> list[PreparedRow]:
    own = [row for row in rows if not row.folder]
    missing = [split for split in SPLITS if all(row.split != split for row in own)]
    if not missing:
        return rows
    sizes = Counter(_unit(row) for row in own if row.split == "train")
    units = rng.sample(sorted(sizes), len(sizes))
    wanted = HELD_OUT_SHARE * sizes.total()
    moved: dict[str, Split] = {}
    for split in missing:
        log.info("Cutting %s from the training rows.", split)
        taken = 0
        while taken < wanted and len(units) > 1:
            unit = units.pop()
            moved[unit] = split
            taken += sizes[unit]
    return [
        replace(row, split=moved.get(_unit(row), "train")) if row.split == "train" else row
        for row in rows
    ]


def _deduplicate(
    rows: Sequence[PreparedRow], dropped: Counter[str]
) -> list[tuple[Split, list[PreparedRow]]]:
    """Each split's rows, less repeats and those that would leak a held-out prompt."""
    held_out: set[str] = set()
    splits = []
    for split in reversed(SPLITS):
        kept: dict[str, PreparedRow] = {}
        for row in (row for row in rows if row.split == split):
            if split == "train" and row.not_for_training:
                dropped[_in_folder(row.not_for_training, row.folder)] += 1
            elif _prompt(row) in held_out:
                dropped[_in_folder("the prompt is also in a held-out split", row.folder)] += 1
            elif kept.setdefault(_line(row), row) is not row:
                dropped[_in_folder("an exact repeat of another row", row.folder)] += 1
        if kept:
            splits.append((split, list(kept.values())))
        held_out.update(map(_prompt, kept.values()))
    return splits[::-1]


def _sample(rows: Sequence[PreparedRow], limit: int, rng: random.Random) -> list[PreparedRow]:
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[_prompt(row)].append(row)
    groups = rng.sample(list(by_prompt.values()), len(by_prompt))
    return [row for group in groups for row in group][:limit]


def _in_folder(reason: str, folder: str) -> str:
    return f"{reason} (in {folder}/)" if folder else reason


def _line(row: PreparedRow) -> str:
    return json.dumps(row.values, ensure_ascii=False)


def _prompt(row: PreparedRow) -> str:
    return str(row.values.get("prompt") or row.values["prefix"][0]) + row.picture


def _unit(row: PreparedRow) -> str:
    return row.unit or _prompt(row)
