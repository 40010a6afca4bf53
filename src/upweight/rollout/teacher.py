"""The teacher of a distillation, which scores each token of the student's completions."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.errors import UserError
from upweight.models.policy import Policy
from upweight.rollout.vllm.completions import ROUTE, read_prompt_logprobs, scoring_request
from upweight.rollout.vllm.pool import ServerPool
from upweight.runtime.processes import on_first
from upweight.settings.serving import GeneratorSettings, server_urls

_PROBED_TOKENS = 200


class VLLMTeacher:
    """A model on vLLM servers, which give the log-probs of the sampled tokens alone."""

    def __init__(self, address: str, student: Policy, settings: GeneratorSettings) -> None:
        self._pool = ServerPool(server_urls(address), settings)
        on_first(self._pool.require_reachable)
        on_first(partial(self._require_vocabulary, student))

    def logprobs(self, groups: Sequence[Group]) -> list[Tensor]:
        """For groups of one completion each. Tokens outside the loss mask get 0."""
        rows = [[*one.prompt, *one.completions[0]] for g in groups for one in g.sequences()]
        bodies = list(map(scoring_request, rows))
        scored = iter(on_first(lambda: self._pool.ask(ROUTE, bodies, read_prompt_logprobs)))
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

    def _require_vocabulary(self, student: Policy) -> None:
        """Each server must split a text from all over the vocabulary as the student does."""
        tokenizer = student.tokenizer
        spread = range(0, len(tokenizer), max(len(tokenizer) // _PROBED_TOKENS, 1))
        text = tokenizer.decode([*sorted(student.codec.stop_ids), *spread])
        own = tokenizer(text, add_special_tokens=False)["input_ids"]
        body = {"prompt": text, "add_special_tokens": False}
        bodies = [body] * len(self._pool.servers)  # They are dealt out in turn.
        if any(ids != own for ids in self._pool.ask("/tokenize", bodies, lambda it: it["tokens"])):
            served = ", ".join(sorted({one.base["id"] for one in self._pool.servers}))
            raise UserError(
                f"The teacher {served} cannot read the student's tokens. "
                "Serve a model with the same vocabulary."
            )
