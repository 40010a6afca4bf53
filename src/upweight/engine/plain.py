"""The plain engine: padded batches through the model's own forward pass and `generate`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Ids
from upweight.engine.collator import Collator, pad
from upweight.engine.sampler import Rollout, Sampler, penalized, require_finite
from upweight.losses.routing import load_balancing_loss

_MASK_IS_ENOUGH = frozenset({"bloom", "mamba", "mpt"})


class PlainEngine:
    """Serves any architecture, and is what the fast engines are tested against."""

    def __init__(self, collator: Collator, router_loss: bool = False) -> None:
        """With `router_loss`, passes with gradients also give the load-balancing loss."""
        self.collator = collator
        self._router_loss = router_loss
        self._model = collator.model

    def cost(self, groups: Sequence[Group]) -> int:
        rows = [len(g.prompt) + len(c) for g in groups for c in g.completions or [()]]
        return len(rows) * max(rows)

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        inputs, scored = scoring_inputs(self.collator, groups)
        output, router_loss = self._forward(inputs, scored)
        logits = self.collator.suppress(output.logits[scored])
        return CompletionStates(last_states(self._model, output)[scored], logits, router_loss)

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        if self._model.config.is_encoder_decoder:
            return encoder_states(self.collator, prompts)
        inputs = self.collator.padded(prompts)
        if self._model.base_model is self._model:  # Llama 4 does not say which part that is.
            output = self._model(**inputs, output_hidden_states=True, logits_to_keep=1)
            return _unpadded(output.hidden_states[-1], inputs)
        return _unpadded(self._model.base_model(**inputs, use_cache=False)[0], inputs)

    def decode(self, sampler: Sampler) -> None:
        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            active = sampler.active
            forced = torch.full_like(logits, -torch.inf)
            if active:
                forced[active, sampler.step(self.collator.suppress(logits[active]))[0]] = 0
            return forced

        generate(
            self.collator,
            [prompt for prompt in sampler.prompts for _ in range(sampler.params.samples)],
            has_ended=lambda _: not sampler.active,
            process=force_choice,
            max_new_tokens=sampler.params.max_tokens,
        )

    def _forward(self, inputs: dict[str, Any], scored: Tensor) -> tuple[Any, Tensor | None]:
        """The model's output and, if it is wanted, the router's loss at each scored token."""
        if not (self._router_loss and torch.is_grad_enabled()):
            return self._model(**inputs), None
        # The router's logits are read from the decoder, since not every model passes them on.
        decoder, found = text_decoder(self._model), []
        with decoder.register_forward_hook(lambda *call: found.append(call[-1]["router_logits"])):
            output = self._model(**inputs, output_router_logits=True)
        mask, top_k = inputs["attention_mask"].bool(), decoder.config.num_experts_per_tok
        return output, load_balancing_loss(found[0], mask, top_k).repeat_interleave(scored.sum(1))


def scoring_inputs(collator: Collator, groups: Sequence[Group]) -> tuple[dict[str, Any], Tensor]:
    """A row for each completion, and the mask of the positions that predict its tokens."""
    rows = [(group.prompt, completion) for group in groups for completion in group.completions]
    options = {"output_hidden_states": True, "use_cache": False}
    if collator.model.config.is_encoder_decoder:
        answer_ids, scored = decoder_inputs(collator.model, groups)
        # Without a mask of its own, T5Gemma's decoder hides every token with the pad id.
        decoder = {"decoder_input_ids": answer_ids, "decoder_attention_mask": scored}
        return collator.padded([prompt for prompt, _ in rows]) | decoder | options, scored
    inputs = collator.padded([[*prompt, *completion[:-1]] for prompt, completion in rows])
    mask = inputs["attention_mask"].bool()
    prompt_ends = torch.tensor([len(prompt) - 1 for prompt, _ in rows], device=mask.device)
    scored = mask & (torch.arange(mask.shape[1], device=mask.device) >= prompt_ends[:, None])
    return inputs | options, scored


def last_states(model: Any, output: Any) -> Tensor:
    is_seq2seq = model.config.is_encoder_decoder
    return (output.decoder_hidden_states if is_seq2seq else output.hidden_states)[-1]


def text_decoder(model: Any) -> Any:
    """A causal model's transformer layers. Llama 4's `get_decoder` returns the whole model."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder)


def generate(
    collator: Collator,
    prompts: Sequence[Ids],
    has_ended: Callable[[Ids], bool],
    process: Callable[[Tensor, Tensor], Tensor],
    **options: Any,
) -> list[list[int]]:
    """transformers' `generate` with only these options: the checkpoint's own never apply."""
    model = collator.model
    causal = not model.config.is_encoder_decoder
    inputs = collator.padded(prompts, left=causal)
    start = inputs["input_ids"].shape[1] if causal else 1

    def criterion(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        completions = sequences[:, start:].tolist()
        return torch.tensor(
            [has_ended(completion) for completion in completions], device=model.device
        )

    checkpoint_config = model.generation_config
    model.generation_config = GenerationConfig(
        decoder_start_token_id=None if causal else decoder_start(model),
        pad_token_id=0,
        use_cache=model.config.model_type != "rwkv",  # Its cache mixes up the rows of a batch.
        **options,
    )
    try:
        sequences = model.generate(
            **inputs, logits_processor=[process], stopping_criteria=[criterion]
        )
    finally:
        model.generation_config = checkpoint_config
    return sequences[:, start:].tolist()


def breaks_with_left_padding(model: Any) -> bool:
    """Whether padding would shift a prompt's positions or enter its state, as in RWKV."""
    if model.config.is_encoder_decoder or model.config.model_type in _MASK_IS_ENOUGH:
        return False
    return "position_ids" not in inspect.signature(model.forward).parameters


def decoder_start(model: Any) -> int:
    own, generation = getattr(model.config, "decoder_start_token_id", None), model.generation_config
    choices = own, generation.decoder_start_token_id, generation.bos_token_id
    return next(token for token in choices if token is not None)


def decoder_inputs(model: Any, groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
    """Each completion shifted right. Padding follows it, where a causal decoder cannot see it."""
    start = decoder_start(model)
    return pad([[start, *c[:-1]] for group in groups for c in group.completions], model.device)


def encoder_states(collator: Collator, prompts: Sequence[Ids]) -> list[Tensor]:
    inputs = collator.padded(prompts)
    return _unpadded(collator.model.get_encoder()(**inputs)[0], inputs)


def _unpadded(states: Tensor, inputs: dict[str, Any]) -> list[Tensor]:
    mask = inputs["attention_mask"].bool()
    return list(states[mask].split(mask.sum(1).tolist()))


def beam_search(collator: Collator, sampler: Sampler) -> list[Rollout]:
    """The best completion for each of the sampler's prompts, without log-probs."""
    prompts, params = sampler.prompts, sampler.params
    start = max(map(len, prompts)) if sampler.is_causal else 1
    probe = torch.zeros(1, device=collator.model.device)  # Collects NaNs without a host sync.

    def has_ended(ids: Ids) -> bool:
        return sampler.has_ended(ids, 1)

    def process(sequences: Tensor, logprobs: Tensor) -> Tensor:
        probe.add_(logprobs[:, 0].sum())
        if collator.suppressed_tokens:
            logprobs = collator.suppress(logprobs).log_softmax(-1)
        if sampler.spare_ids is not None:
            logprobs = logprobs.index_fill(1, sampler.spare_ids, -torch.inf).log_softmax(-1)
        # transformers' own penalty counts padding as seen, so a result would depend on its batch.
        of_row = (row // params.beams for row in range(len(sequences)))
        seen = sampler.seen(of_row, (ids[start:].tolist() for ids in sequences), logprobs)
        return logprobs if seen is None else penalized(logprobs, seen, params)

    options = {"max_new_tokens": params.max_tokens, "eos_token_id": list(sampler.stop_ids) or None}
    rollouts = []
    for ids in generate(collator, prompts, has_ended, process, num_beams=params.beams, **options):
        end = next((end for end in range(1, len(ids) + 1) if has_ended(ids[:end])), None)
        rollouts.append(Rollout(ids[:end], stopped=end is not None))
        sampler.on_end()
    require_finite(probe.tolist())
    return rollouts
