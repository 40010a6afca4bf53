"""Cutting a text into sentences."""

import re

Span = tuple[int, int]


def sentence_spans(text: str) -> list[Span]:
    """Where each sentence starts and ends, without the whitespace around it."""
    return [match.span() for match in re.finditer(r"\S.*?(?:[.!?](?=\s)|\Z)", text.rstrip(), re.S)]


def split_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]
