"""A count agrees with its noun: "1 update", and never "1 updates"."""

import ast
import re
from pathlib import Path

import pytest

import upweight
from upweight.runtime.terminal import counted

SOURCE = Path(upweight.__file__).parent
NOUNS = (
    "answers bytes calls characters choices columns completions entries episodes epochs files "
    "gradients hosts images logits numbers pairs positions problems processes prompts questions "
    "ratings remarks requests rewards rounds rows runs samples scores seconds sentences steps "
    "tasks times tokens tries turns updates vectors weights words"
)
# A value that can be seen to be a count, up to two adjectives, and a plural.
COUNT_AND_PLURAL = re.compile(
    rf"(?:\{{count\}}|%d) (?:(?!(?:of|the|to|for|and|in|with)\b)[a-z-]+ ){{0,2}}"
    rf"(?:{NOUNS.replace(' ', '|')})\b"
)
NAMES_A_COUNT = re.compile(r"len\(|sum\(|count|total|limit|steps|size|seconds|timeout")


def is_count(value):
    code, form = ast.unparse(value.value), ast.unparse(value.format_spec or ast.Constant(""))
    if code.isupper() or "counted(" in code:  # A constant is known not to be 1.
        return False
    return bool(NAMES_A_COUNT.search(code) or re.search(r",|\.0f|g", form))


def texts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.JoinedStr):
            yield "".join(
                part.value if isinstance(part, ast.Constant) else f"{{{'count' * is_count(part)}}}"
                for part in node.values
            )


def test_no_message_puts_a_fixed_plural_after_a_count():
    fixed = {
        f"{path.relative_to(SOURCE)}: {found[0]}"
        for path in SOURCE.rglob("*.py")
        for text in texts(path)
        for found in COUNT_AND_PLURAL.finditer(text)
    }
    for path in SOURCE.rglob("*.jinja"):
        text = re.sub(r"\{\{.*?\}\}", "{count}", path.read_text("utf-8"))
        fixed |= {f"{path.name}: {found}" for found in COUNT_AND_PLURAL.findall(text)}
    assert not fixed, "Write these with `counted`."


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ((0, "update"), "0 updates"),
        ((1, "update"), "1 update"),
        ((1_234_567, "weight"), "1,234,567 weights"),
        ((1, "try", "tries"), "1 try"),
        ((2, "try", "tries"), "2 tries"),
        ((1.0, "second"), "1 second"),
        ((0.25, "second"), "0.25 seconds"),
    ],
)
def test_counted(given, said):
    assert counted(*given) == said
