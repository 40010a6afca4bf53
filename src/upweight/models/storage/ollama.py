"""A Modelfile, with which Ollama asks a model as it was trained.

Ollama's templates are Go's. Ours is built from what the chat template writes between the texts of
a conversation, and is checked against it on a longer one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from upweight.data.prompt_templates import fill, template_columns
from upweight.data.tokenizing.codec import TextCodec
from upweight.errors import UserError

FILE = "Modelfile"
_TEXT = "UPWEIGHT_TEXT"
_START, _END = "", "end"
_PROBES = (["user"], ["system", "user", "assistant", "user"])
_CHECKS = (["user", "assistant"] * 2 + ["user"], ["system", *["user", "assistant"] * 2, "user"])
_OPTIONS = {"temperature": 0, "repeat_penalty": 1}
"""As `upweight generate` decodes. Ollama's own defaults sample, and punish repetition."""

Joints = Mapping[tuple[str, str], str]
"""The text between two turns, by their roles."""


def modelfile(codec: TextCodec, system: str | None, stop: Sequence[str]) -> str:
    # A Modelfile cannot quote every text, so such a system prompt goes into the template.
    is_quotable = system is not None and '"' not in system
    before, _, after = _wrapped(codec).partition(_TEXT)
    if codec.settings.chat:
        template = _chat_template(_joints(codec), before, after, None if is_quotable else system)
    else:
        template = _literal(before) + "{{ .Prompt }}" + _literal(after)
    ends = [*codec.tokenizer.convert_ids_to_tokens(sorted(codec.stop_ids)), *stop]
    if unquotable := [end for end in ends if '"' in end]:
        raise UserError(f"A Modelfile cannot hold the stop string {unquotable[0]!r}.")
    lines = ["FROM .", f'TEMPLATE """{template}"""', *[f'SYSTEM """{system}"""'] * is_quotable]
    lines += [f'PARAMETER stop """{end}"""' for end in ends]
    lines += [f"PARAMETER {name} {value}" for name, value in _OPTIONS.items()]
    return "\n".join(lines) + "\n"


def _wrapped(codec: TextCodec) -> str:
    template = codec.settings.prompt_template or "{prompt}"
    if (columns := template_columns(template)) or template.count("{prompt}") != 1:
        raise UserError(
            f"Ollama gives a model only the prompt, once, and --prompt-template takes {columns}. "
            "Export with --merge alone, and write the whole prompt in your program."
        )
    return fill(template, {"prompt": _TEXT, "eos": codec.tokenizer.eos_token})


def _joints(codec: TextCodec) -> Joints:
    def written(roles: Sequence[str]) -> list[tuple[tuple[str, str], str]]:
        text = codec.template.probe(*({"role": r, "content": _TEXT} for r in roles), prompt=True)
        bos, adds_bos = codec.tokenizer.bos_token or "", codec.tokenizer("")["input_ids"][:1]
        # Ollama adds a BOS wherever the tokenizer does.
        text = text.removeprefix(bos) if adds_bos == [codec.tokenizer.bos_token_id] else text
        pieces, pairs = text.split(_TEXT), list(pairwise([_START, *roles, _END]))
        return list(zip(pairs, pieces, strict=True)) if len(pieces) == len(pairs) else []

    joints = dict(one for roles in (*_PROBES, _CHECKS[0]) for one in written(roles))
    seen = [one for roles in (*_PROBES, *_CHECKS) for one in written(roles)]
    if not written(_CHECKS[0]) or any(joints[pair] != text for pair, text in seen):
        raise UserError(
            "This chat template writes a turn differently by its place, so no Modelfile can be "
            "made of it. Export with --merge alone, and take Ollama's own template for this family."
        )
    return joints


def _chat_template(joints: Joints, before: str, after: str, system: str | None) -> str:
    joints = dict(joints)
    if system:
        joints[_START, "user"] = joints[_START, "system"] + system + joints["system", "user"]
    branches = "".join(
        f'{{{{ if and (eq $last "{last}") (eq $turn.Role "{role}") }}}}'
        f"{_literal(text)}{{{{ end }}}}"
        for (last, role), text in joints.items()
        if role != _END
    )
    # --prompt-template goes around the last question alone.
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    return (
        f'{{{{ $last := "" }}}}{{{{ range $i, $turn := .Messages }}}}{branches}'
        + f"{is_last}{_literal(before)}{{{{ end }}}}" * bool(before)
        + "{{ $turn.Content }}{{ $last = $turn.Role }}{{ end }}"
        + _literal(after + joints["user", _END])
    )


def _literal(text: str) -> str:
    """As a Go string, so that no text is read as an action or ends the Modelfile's quotes."""
    quoted = re.sub(
        r"\\(.)",
        lambda one: r"\x22" if one[1] == '"' else one[0],
        json.dumps(text, ensure_ascii=False),
    )
    return f"{{{{ {quoted} }}}}" if text else ""
