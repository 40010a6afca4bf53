"""Answers from a model behind an OpenAI-compatible endpoint, to compare a local one with."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from upweight.data.records import Example
from upweight.data.template_columns import TEMPLATE_COLUMNS
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.judges.records import Reply, Request
from upweight.judges.server import ServerBackend
from upweight.runtime.cache import Cache
from upweight.runtime.progress import progress
from upweight.runtime.terminal import counted
from upweight.settings.commands import EvaluateSettings

_SENT = ("role", "content", "tool_calls", "tool_call_id")
_NO_ROOM = "reached the token limit before it wrote anything (raise --max-completion-tokens)"

log = logging.getLogger(__name__)


class Written(NamedTuple):
    """An answer as a server sent it."""

    text: str
    is_cut: bool


def endpoint_answers(
    settings: EvaluateSettings,
    codec: TextCodec,
    examples: Sequence[Example],
    params: SamplingParams,
    kept: Cache,
) -> list[Written | None]:
    """`params.samples` for each example in turn, and None where the server would give none.

    Each is `kept` as it comes, since it may have cost money.
    """
    if any(one.images or any(map(one.columns.get, TEMPLATE_COLUMNS)) for one in examples):
        raise UserError(
            "A --reference on a server is sent only messages, and these prompts have images, tools "
            "or other inputs of a chat template. Give a local --reference, or none."
        )
    url, model = str(settings.reference).rstrip("/"), settings.reference_model
    options = {key: getattr(params, key) for key in ("max_tokens", "temperature", "top_p")}
    options["stop"] = list(params.stop) or None
    requests = [
        Request("answer", "", f"{model} at {url}, sample {sample}", (), body=body)
        for body in ({"messages": _messages(codec, one), **options} for one in examples)
        for sample in range(params.samples)
    ]
    found, failures = kept.read([one.id for one in requests]), []

    def deliver(request: Request, reply: Reply) -> None:
        if reply.failure and reply.is_outage:
            raise UserError(f"The reference at {url} {reply.failure}. Its replies so far are kept.")
        if reply.failure or (reply.is_cut and not reply.text.strip()):
            failures.append(reply.failure or _NO_ROOM)
        else:
            found[request.id] = [reply.text, reply.is_cut]
            kept.write({request.id: found[request.id]})
        advance(1)

    missing = [one for one in requests if one.id not in found]
    server = ServerBackend(url, settings.model_copy(update={"judge_model": model}), "reference")
    with progress("Asking the reference", len(missing)) as advance:
        server.ask(iter(missing), deliver)
    if not found:
        raise UserError(f"The reference at {url} answered no prompt. It {failures[-1]}.")
    if failures:
        message = "Left out %s of the reference's. On the last, it %s."
        log.warning(message, counted(len(failures), "answer"), failures[-1])
    if refused := sorted(server.refused_options - {"max_tokens"}):
        log.warning("The reference refuses %s, and so used its own.", " and ".join(refused))
    return [Written(*found[one.id]) if one.id in found else None for one in requests]


def _messages(codec: TextCodec, example: Example) -> list[dict[str, Any]]:
    """Without the logs' own fields, such as ids, which are no business of the server's."""
    return [{k: v for k, v in turn.items() if k in _SENT} for turn in codec.messages(example)]
