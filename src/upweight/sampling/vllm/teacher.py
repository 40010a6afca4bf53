"""The teacher of a distillation, which scores each token of the student's completions."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor

from upweight.data.records import Group
from upweight.errors import UserError
from upweight.models.policy import Policy
from upweight.runtime.processes import on_first
from upweight.sampling.vllm.completions import ROUTE, read_prompt_logprobs, scoring_request
from upweight.sampling.vllm.pool import ServerPool
from upweight.sampling.vllm.server import Json
from upweight.settings.serving import VLLM, GeneratorSettings, server_urls

_PROBED_TOKENS = 200

log = logging.getLogger(__name__)


class VLLMTeacher:
    """A model on vLLM servers, which give the log-probs of the sampled tokens alone."""

    def __init__(self, address: str, student: Policy, settings: GeneratorSettings) -> None:
        self._pool = ServerPool(server_urls(address), settings)
        self._ends, added = student.codec.stop_ids, student.tokenizer.added_tokens_decoder
        self._controls = {token: one.content for token, one in added.items() if one.special}
        on_first(self._pool.require_reachable)
        on_first(partial(_require_one_teacher, self._pool, student, settings))
        on_first(partial(self._require_vocabulary, student))

    def logprobs(self, groups: Sequence[Group]) -> list[Tensor]:
        """For groups of one completion each. Tokens outside the loss mask get 0."""
        rows = [[*one.prompt, *one.completions[0]] for g in groups for one in g.sequences()]
        bodies = [scoring_request(row) | {"prompt_logprobs": 1} for row in rows]
        scored = iter(on_first(lambda: self._pool.ask(ROUTE, bodies, self._read)))
        found = []
        for group in groups:
            trained = [
                logprob
                for one in group.sequences()
                for logprob in compress(next(scored)[len(one.prompt) - 1 :], one.loss_mask)
            ]
            mask = torch.tensor(group.loss_mask, dtype=torch.bool)
            found.append(torch.zeros(len(mask)).masked_scatter(mask, torch.tensor(trained)))
        return found

    def _read(self, reply: Json) -> list[float]:
        """Where the teacher's likeliest token is another end token, that counts for the end too."""
        logprobs, choice = read_prompt_logprobs(reply), reply["choices"][0]
        for place, token in enumerate(choice["prompt_token_ids"][1:]):
            if token not in self._ends:
                continue
            for likeliest, entry in choice["prompt_logprobs"][place + 1].items():
                if (other := int(likeliest)) in self._ends - {token}:
                    logprobs[place] = float(np.logaddexp(logprobs[place], entry["logprob"]))
                elif other != token and place == len(logprobs) - 1 and other in self._controls:
                    log.warning(
                        "Where the student stops, the teacher writes %s. If that is its end token, "
                        "which a server does not say, load the teacher locally: the student would "
                        "unlearn to stop.",
                        self._controls.pop(other),
                    )
        return logprobs

    def _require_vocabulary(self, student: Policy) -> None:
        """Each server must split a text from all over the vocabulary as the student does."""
        tokenizer = student.tokenizer
        spread = range(0, len(tokenizer), max(len(tokenizer) // _PROBED_TOKENS, 1))
        text = tokenizer.decode([*sorted(student.codec.stop_ids), *spread])
        own = tokenizer(text, add_special_tokens=False)["input_ids"]
        body = {"prompt": text, "add_special_tokens": False}
        bodies = [body] * len(self._pool.servers)  # They are dealt out in turn.
        if any(ids != own for ids in self._pool.ask("/tokenize", bodies, lambda it: it["tokens"])):
            served = ", ".join(sorted({one.served for one in self._pool.servers}))
            raise UserError(
                f"The teacher {served} cannot read the student's tokens. "
                "Serve a model with the same vocabulary."
            )


def _require_one_teacher(pool: ServerPool, student: Policy, settings: GeneratorSettings) -> None:
    """The servers must all hold the same model, and keep it."""
    if len({server.signed_name or server.root for server in pool.servers}) > 1:
        held = ", ".join(f"{server.url} has {server.served}" for server in pool.servers)
        raise UserError(f"The teacher's servers differ: {held}. Start them all with one model.")
    shared = [server.url for server in pool.servers if VLLM + server.url in settings.generator]
    if shared and not isinstance(student.model, PeftModel):
        raise UserError(
            f"The student's weights would replace the teacher's on {shared[0]}. "
            "Give --generator and --teacher a server each."
        )
