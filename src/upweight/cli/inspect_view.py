"""An inspection on the terminal."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from upweight.data.inspection import Bin, FirstExample, Inspection, Lengths, RewardSummary, Stretch
from upweight.runtime.terminal import counted, printable, without_middle

EXCERPT_CHARS = 240
SHOWN_TURNS = 4
BAR_WIDTH = 30

Entries = Iterator[tuple[str, str]]


def show(inspection: Inspection) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    sections = {
        "How it was read": _reading(inspection),
        "First example": _example(inspection.first_example),
        "Counts": _counts(inspection),
        f"Lengths in {inspection.length_unit}": _lengths(inspection),
        "Rewards": _rewards(inspection.rewards, "#" if console.options.ascii_only else "█"),
        "What there is to learn": _signal(inspection),
        "Notes": (("-", note) for note in inspection.notes),
    }
    for title, entries in sections.items():
        table = _table(entries, console.encoding)
        if table.row_count:
            console.print(Text(title, style="bold"))
            console.print(Padding(table, (0, 0, 1, 2), expand=False))
        if title == "First example" and inspection.sequences:
            _show_sequences(console, inspection.sequences)


def _show_sequences(console: Console, sequences: list[list[Stretch]]) -> None:
    """Brackets also mark what is trained, since a file or a pipe keeps no colour."""
    opening, closing = ("[[", "]]") if console.options.ascii_only else ("⟦", "⟧")
    console.print(Text(f"As trained (the loss is on the {opening}green{closing} tokens)", "bold"))
    for sequence in sequences:
        line = Text()
        for stretch in sequence:
            text = without_middle(stretch.text, EXCERPT_CHARS).replace("\n", "\\n")
            text = printable(text, console.encoding)
            if stretch.trained:
                line.append(opening + text + closing, "green")
            else:
                line.append(text, "dim")
        console.print(Padding(line, (0, 0, 1, 2), expand=False))


def _table(entries: Iterable[tuple[str, str]], encoding: str) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", overflow="fold", max_width=24)
    table.add_column(overflow="fold")
    for entry in entries:
        table.add_row(*(Text(printable(cell, encoding)) for cell in entry))
    return table


def _reading(found: Inspection) -> Entries:
    yield "layout", found.layout
    for role, column in found.columns.items():
        yield role.replace("_", " "), f"column '{column}'"
    # Rewards are also given some columns that have a role, which are shown above.
    others = [c for c in found.first_example.other_columns if c not in found.columns.values()]
    if others:
        yield "other columns", _excerpt(", ".join(others))
    for reason, count in found.dropped.items():
        yield "rows left out", f"{count:,} ({reason})"


def _example(example: FirstExample) -> Entries:
    if isinstance(example.prompt, str):
        yield "prompt", _excerpt(example.prompt)
    else:
        if len(example.prompt) > SHOWN_TURNS:
            yield "...", f"the last {SHOWN_TURNS} of {counted(len(example.prompt), 'turn')}"
        for message in example.prompt[-SHOWN_TURNS:]:
            yield message["role"], _excerpt(message["content"])
    for answer in example.answers:
        reward = "" if answer.reward is None else f" ({answer.reward:.4g})"
        yield ("rejected" if answer.rejected else "answer") + reward, _excerpt(answer.text)


def _counts(found: Inspection) -> Entries:
    counts = found.counts
    several = counts.prompts_with_several_answers
    yield "rows", f"{counts.rows:,}"
    yield "prompts", f"{counts.prompts:,} ({several:,} with several answers)"
    if images := found.images:
        yield "images", f"{images.distinct:,} distinct ({images.without_a_file:,} without a file)"
        yield "prompts with images", f"{images.prompts:,} (up to {images.most_in_a_prompt:,} each)"
    if counts.answers:
        kinds = f"{counts.scored:,} scored, {counts.rejected:,} rejected"
        yield "answers", f"{counts.answers:,} ({kinds}, {counts.empty_answers:,} empty)"
        conflicts = f"{counts.conflicting_duplicates:,} with another reward"
        yield "duplicates", f"{counts.duplicate_answers:,} ({conflicts})"


def _lengths(found: Inspection) -> Entries:
    yield "prompts", _length_summary(found.prompt_lengths)
    if found.answer_lengths:
        yield "answers", _length_summary(found.answer_lengths)


def _length_summary(lengths: Lengths) -> str:
    spread, cut = lengths.spread, lengths.truncation
    summary = f"median {spread.median:,.0f}, 95% up to {spread.p95:,.0f}, longest {spread.max:,.0f}"
    if cut is None:
        return summary
    return (
        f"{summary}\nthe limit of {cut.limit:,} cuts {cut.texts_cut:,} "
        f"({cut.share_of_texts:.1%}), and {cut.share_of_tokens:.1%} of all their tokens"
    )


def _rewards(rewards: RewardSummary | None, block: str) -> Entries:
    if rewards is None:
        return
    spread = rewards.spread
    yield "range", f"{spread.min:.4g} to {spread.max:.4g}, median {spread.median:.4g}"
    yield "mean", f"{spread.mean:.4g}, standard deviation {spread.std:.3g}"
    yield "mapping", rewards.mapping
    for name, mean in rewards.component_means.items():
        yield name, f"mean {mean:.4g}"
    tallest = max(bar.count for bar in rewards.histogram)
    for bar in rewards.histogram:
        yield _range(bar), f"{block * round(BAR_WIDTH * bar.count / tallest)} {bar.count:,}".strip()


def _signal(found: Inspection) -> Entries:
    if rewards := found.rewards:
        yield "unequal rewards", counted(rewards.prompts_with_contrast, "prompt")
        if rewards.length_correlation is not None:
            yield "reward and length", f"correlation {rewards.length_correlation:+.2f}"
    if pairs := found.preferences:
        yield "ranked pairs", f"{pairs.pairs:,}; the longer answer wins {pairs.longer_wins:.0%}"
    if advantages := found.advantages:
        answers = counted(advantages.count, "answer")
        yield "better than usual", f"{advantages.positive_share:.1%} of {answers}"
        yield "effective sample size", f"{advantages.effective_sample_size:,.0f}"


def _range(bar: Bin) -> str:
    return f"{bar.low:.4g}" if bar.low == bar.high else f"{bar.low:.3g} to {bar.high:.3g}"


def _excerpt(text: str) -> str:
    shortened = text if len(text) <= EXCERPT_CHARS else text[:EXCERPT_CHARS] + "..."
    return shortened.replace("\n", "\\n") or "(empty)"
