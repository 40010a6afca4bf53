"""Signs that sentence scores rose by how much was said, rather than by what."""

from collections.abc import Iterator, Sequence

from upweight.data.sentences import split_sentences
from upweight.evaluation.records import Output
from upweight.evaluation.warnings import clear_move

COUNT_FACTOR = 1.25
REPEATS_RISE = 0.05


def sentence_warnings(before: Sequence[Output], after: Sequence[Output]) -> Iterator[str]:
    if not any(output.sentences for output in (*before, *after)):
        return
    counts = clear_move(before, after, lambda output: len(split_sentences(output.completion)))
    if counts and max(counts) > COUNT_FACTOR * min(counts):
        old, new = counts
        if new > old:
            cause = "Each one above neutral is paid for, so check that they are not filler."
        else:
            cause = "Each one below neutral costs, so check that hard steps are not left out."
        yield f"Sentence drift: answers went from {old:.1f} to {new:.1f} sentences. {cause}"
    repeats = clear_move(before, after, _repeated_share)
    if repeats and repeats[1] - repeats[0] > REPEATS_RISE:
        yield (
            f"Repeated sentences: {repeats[1]:.0%} of an answer's sentences repeat an earlier one, "
            f"up from {repeats[0]:.0%}. A reward that reads them one by one pays for each copy."
        )


def _repeated_share(output: Output) -> float:
    sentences = [sentence.casefold() for sentence in split_sentences(output.completion)]
    return 1 - len(set(sentences)) / len(sentences) if sentences else 0.0
