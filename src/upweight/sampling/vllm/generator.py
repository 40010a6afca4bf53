"""`--generator vllm:URL`."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel

from upweight.engine.sampler import Rollout, SamplingParams
from upweight.errors import UserError
from upweight.models.policy import Policy
from upweight.models.storage.source import read_json
from upweight.runtime import processes
from upweight.runtime.progress import progress
from upweight.sampling.generator import Generator, KeyedPrompt
from upweight.sampling.vllm.check import SamplingGaps, names_copy_of, probe, was_started_with
from upweight.sampling.vllm.completions import ROUTE, read_rollouts, sampling_request
from upweight.sampling.vllm.pool import ServerPool
from upweight.sampling.vllm.server import ServedWeights, Unavailable, VLLMServer
from upweight.sampling.vllm.weights import WeightExporter
from upweight.settings.serving import USUAL_SAMPLING_GAP, VLLM, GeneratorSettings

CHECK_EVERY = 16
"""Weight syncs between checks of a server. A new adapter is also checked at 2, 4 and 8."""
_EXACT = 1e-4
"""Only the same weights, in float32 on both sides, give log-probs this close."""
_MOST_BIASES = 1024
"""vLLM's limit on the ids in a `logit_bias`."""

log = logging.getLogger(__name__)


class VLLMGenerator(Generator):
    """Samples on vLLM servers. `generate` never touches the model, which may train meanwhile.

    Only the first process of a launch talks to them.
    """

    has_own_weights = True

    def __init__(self, policy: Policy, settings: GeneratorSettings, folder: Path) -> None:
        """The weights pass through `folder`, and are removed on closing."""
        _require_servable(policy)
        self.policy, self._limit = policy, settings.max_sampling_gap
        self._pool = ServerPool([one.removeprefix(VLLM) for one in settings.generator], settings)
        processes.on_first(self._pool.require_reachable)
        self._exporter = WeightExporter(policy, folder)
        self._sent: ServedWeights | None = None
        self._syncs = 0
        # The head's spare rows are no tokens, so the server must not sample them.
        spare_ids = policy.decoder.spare_ids
        spare = [] if spare_ids is None else spare_ids[:_MOST_BIASES].tolist()
        self._banned = {"logit_bias": dict.fromkeys(map(str, spare), -100)} if spare else {}

    def sync_weights(self) -> None:
        self._send()
        is_due = self._syncs % CHECK_EVERY == 0 or self._syncs in (2, 4, 8)
        for server in self._pool.servers:
            if processes.on_first(partial(self._wants_check, server, is_due)):
                self._check(server)
        self._syncs += 1

    def generate(
        self, prompts: Sequence[KeyedPrompt], params: SamplingParams
    ) -> list[list[Rollout]]:
        stop_ids = self.policy.codec.stop_ids
        bodies = [sampling_request(one, params, stop_ids) | self._banned for one in prompts]

        def has_ended(ids: Sequence[int]) -> bool:
            return self.policy.decoder.has_ended(params.stop, ids, len(ids))

        read = partial(read_rollouts, params=params, has_ended=has_ended)
        with progress("Generating", len(prompts)) as advance:
            return processes.on_first(lambda: self._pool.ask(ROUTE, bodies, read, advance))

    def close(self) -> None:
        if not processes.rank():  # Without waiting for the others, which may have failed.
            self._pool.release()
            self._exporter.remove()

    def _send(self) -> None:
        weights = self._exporter.export()
        processes.on_first(lambda: self._pool.hold(weights))
        self._exporter.drop_all_but(weights)
        self._sent = weights

    def _wants_check(self, server: VLLMServer, is_due: bool) -> bool:
        return server in self._pool.up and (is_due or server.url in self._pool.returned)

    def _check(self, server: VLLMServer) -> None:
        prompt, params = probe(self.policy)
        body = sampling_request(KeyedPrompt(prompt, [self._syncs]), params, stop_ids=())
        read = partial(read_rollouts, params=params, has_ended=lambda _: False)

        def sample() -> list[Rollout]:
            try:
                return self._pool.ask(ROUTE, [body], read, only=server)[0]
            except Unavailable:  # It is checked when it comes back.
                return []

        if not (rollouts := processes.on_first(sample)):
            return
        gaps = SamplingGaps.of(self.policy, prompt, rollouts)
        said = f"The log-probs of {server.url} are {gaps.policy:.3f} nats a token from the model's."
        served, base = processes.on_first(lambda: server.served), self.policy.model.name_or_path
        is_proven = processes.on_first(lambda: gaps.policy < _EXACT or self._has_base(server, base))
        doubt = (
            f"The server at {server.url} was started with {served}, and cannot show that it holds "
            f"the present weights of {base}. Start it with `upweight serve {base}`."
        )
        if not (is_proven or self._sent or getattr(self.policy.model, "is_quantized", False)):
            self._exporter.includes_frozen = True
            try:
                self._send()
            except UserError as error:
                raise UserError(f"{doubt} Sending them failed too. {error}") from None
            self._check(server)
            return
        if fault := gaps.fault(served, self._limit):
            raise UserError(f"{said} {fault}")
        if not is_proven:
            raise UserError(f"{doubt} If it is quantized on purpose, raise --max-sampling-gap.")
        log.log(logging.DEBUG if self._syncs else logging.INFO, "%s", said)
        self._pool.returned.discard(server.url)

    def _has_base(self, server: VLLMServer, base: str) -> bool:
        """Whether it has the weights that were not sent to it."""
        if self._sent and not self._sent.is_adapter:
            return True
        if self._exporter.tied and server.takes_weights:
            return False  # On a CPU, the head of the last model that it was sent stays behind.
        if self._limit > USUAL_SAMPLING_GAP and (self._sent or not server.takes_weights):
            return True  # The user expects other weights, such as quantized ones.
        return was_started_with(server, base) or (bool(self._sent) and names_copy_of(server, base))


def require_lora_support(config: Any) -> None:
    if config.model_type == "gpt2":
        raise UserError("vLLM has no LoRA for GPT-2. Serve and train it with --lora-rank 0.")


def _require_servable(policy: Policy) -> None:
    model = policy.model
    if policy.codec.encoder_decoder:
        raise UserError("vLLM is for causal models here. Use --generator local with this one.")
    stored = read_json(model.name_or_path, "config.json") or {}
    rows = model.config.get_text_config().vocab_size
    if rows > stored.get("text_config", stored).get("vocab_size", rows):
        raise UserError(
            f"{model.name_or_path} has more tokens than embeddings, and a server cannot grow them. "
            "Use --generator local, or serve a model that was trained and saved with them."
        )
    if isinstance(model, PeftModel):
        require_lora_support(model.config)
        config = model.active_peft_config
        is_plain = isinstance(config, LoraConfig) and not (
            config.trainable_token_indices or config.modules_to_save or config.use_dora
        )
        if not is_plain:
            raise UserError(
                "vLLM takes only plain LoRA, and this adapter holds more, such as DoRA, whole "
                "layers, or the embedding of an added or untrained token. Merge it first "
                "(upweight export --merge), train with --lora-rank 0, or use --generator local."
            )
