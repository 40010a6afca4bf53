"""YAML as people write it, read safely and within limits."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from upweight.errors import UserError
from upweight.runtime.text import open_text

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000

_DIGITS = r"[0-9][0-9_]*"
_SCALARS = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": rf"[-+]?(({_DIGITS}\.[0-9_]*|\.{_DIGITS})([eE][-+]?[0-9]+)?|{_DIGITS}[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
_COMMENT_WITH_PLACEHOLDER = re.compile(r"[ \t]+#[^\r\n]*\{")


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Data goes in --data.")
    try:
        return _Loader(text, path).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path}{line}: not valid YAML: {error.problem}. Indent with spaces, put one after "
            "each colon, and put single quotes around a value that holds braces, a backslash "
            "or ': '."
        ) from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:  # As from `!!int many`.
        raise UserError(f"{path}: not valid YAML ({error!r}). Write plain values.") from None


def setting_name(key: Any) -> str:
    """Case, spaces and hyphens do not matter."""
    return re.sub(r"[\s-]", "_", str(key).lower())


class _Loader(yaml.SafeLoader):
    """Safe YAML without the guesses of version 1.1: `off`, `no`, `010` and dates stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{kind}", re.compile(rf"(?:{pattern})\Z"))
            for kind, pattern in _SCALARS.items()
        ]
    }

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._text, self._path = text, path

    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent, and PyYAML nowhere."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def compose_document(self) -> yaml.Node | None:
        """A few lines of aliases can stand for billions of values, or for no end of them."""
        nodes: list[Any] = [super().compose_document()]
        for node in nodes:
            if isinstance(node, yaml.SequenceNode):
                nodes += node.value
            elif isinstance(node, yaml.MappingNode):
                nodes += [part for pair in node.value for part in pair]
            if len(nodes) > MAX_VALUES:
                raise UserError(
                    f"{self._path} holds more than the limit of {MAX_VALUES:,} values. "
                    "Look for aliases (*NAME) within what they repeat."
                )
        return nodes[0]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                continue  # refused when it is constructed
            where = f"{self._path}, line {key.start_mark.line + 1}: {key.value!r}"
            if (name := setting_name(key.value)) in seen:
                raise UserError(f"{where} is set twice. Remove one of them.")
            seen.add(name)
            if name.endswith("template") and self._is_cut_by_comment(value):
                raise UserError(f"{where} ends where ' #' begins a comment. Put it in quotes.")
        return mapping

    def _is_cut_by_comment(self, value: Any) -> bool:
        unquoted = isinstance(value, yaml.ScalarNode) and not value.style
        return unquoted and bool(_COMMENT_WITH_PLACEHOLDER.match(self._text, value.end_mark.index))


def as_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.dump(dict(settings), Dumper=_QuotingDumper, sort_keys=False)


class _QuotingDumper(yaml.SafeDumper):
    """Also quotes text such as 1e5, which recipes read as a number."""


_QuotingDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$"), None
)
