"""The models and the text that the rows run on."""

import random
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from meter import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from work import Lengths, Pair

import upweight
from upweight import Completion, Example
from upweight.data.tokenizing.codec import TextCodec
from upweight.runtime.cache import digest
from upweight.settings.prompts import PromptSettings

_POOL = 1024
_SHALLOWER = 6
_WORDS = ("river", "stone", "light", "paper", "the", "and", "under", "green")


@cache
def local(model: str) -> str:
    """A folder, so that no run waits for a hub."""
    if Path(model).is_dir():
        return str(Path(model).resolve())
    wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
    return snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*")


def shallow(model: str, vocabulary: int | None, folder: Path) -> str:
    """A random model with a sixth of the layers: the same shapes for a part of the time."""
    config = AutoConfig.from_pretrained(model)
    config.num_hidden_layers = max(1, config.num_hidden_layers // _SHALLOWER)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    config.vocab_size = max(vocabulary or 0, config.vocab_size)
    return _random_model(config, model, folder)


def shaped(model: str, shape: Mapping[str, Any], folder: Path) -> str:
    """A random Llama of these sizes, with the model's tokenizer."""
    own = AutoConfig.from_pretrained(model)
    ends = {"bos_token_id": own.bos_token_id, "eos_token_id": own.eos_token_id}
    config = LlamaConfig(**shape, **ends, max_position_embeddings=8192, dtype="bfloat16")
    return _random_model(config, model, folder)


def _random_model(config: Any, tokenizer: str, folder: Path) -> str:
    path = folder.resolve() / digest(tokenizer, config.to_json_string())[:16]
    if not path.exists():
        unfinished = path.with_suffix(".part")
        torch.manual_seed(0)
        with torch.device(DEVICE):
            AutoModelForCausalLM.from_config(config).save_pretrained(unfinished)
        torch.cuda.empty_cache()  # The workers need all of it.
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(unfinished)
        unfinished.rename(path)
    return str(path)


def weight_count(model: str) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).num_parameters()


def choose_pairs(model: str, data: str | None, count: int, longest: int | None) -> list[Pair]:
    """At even quantiles of length, so that even a few stand for the whole file."""
    longest_prompt = longest or Lengths().prompt
    pool = [p for p in _pairs_by_length(model, data) if len(p.prompt_ids) <= longest_prompt]
    if len(pool) < count:
        sys.exit(
            f"{count} different prompts of at most {longest_prompt} tokens are needed, "
            f"and there are {len(pool)}. Lower --size."
        )
    pairs = [pool[(2 * place + 1) * len(pool) // (2 * count)] for place in range(count)]
    random.Random(0).shuffle(pairs)
    return pairs


def opened(model: str, pairs: Sequence[Pair], lengths: Lengths) -> list[Pair]:
    """With the same made-up opening before every prompt."""
    if not lengths.opening:
        return list(pairs)
    opening = " ".join(random.Random(1).choices(_WORDS, k=lengths.opening - 1))
    examples = [
        Example(f"{opening}\n{one.prompt}", [Completion(one.chosen), Completion(one.rejected)])
        for one in pairs
    ]
    return _pairs(model, examples, lengths)


def as_turns(model: str, pairs: Sequence[Pair], lengths: Lengths) -> list[Pair]:
    """Each prompt follows the earlier turns, less the first half of their answers.

    That is what a template does which drops the reasoning of earlier turns.
    """
    if lengths.turns == 1:
        return list(pairs)
    examples, history = [], ""
    for number, one in enumerate(pairs):
        prompt = (history if number % lengths.turns else "") + one.prompt
        examples.append(Example(prompt, [Completion(one.chosen), Completion(one.rejected)]))
        history = f"{prompt}{one.chosen[len(one.chosen) // 2 :]}\n"
    return _pairs(model, examples, lengths)


@cache
def full_pairs(model: str, count: int, lengths: Lengths) -> list[Pair]:
    """Made-up text, of between half and all of the lengths."""
    draw = random.Random(0)

    def words(most: int) -> str:
        return " ".join(draw.choices(_WORDS, k=draw.randint(most // 2, most)))

    examples = [
        Example(words(own), [Completion(words(lengths.answer)) for _ in range(2)])
        for own in [lengths.prompt - lengths.opening] * count
    ]
    return opened(model, _pairs(model, examples, lengths), lengths)


@cache
def _pairs_by_length(model: str, data: str | None) -> list[Pair]:
    return sorted(_pairs(model, _examples(data), Lengths()), key=lambda pair: pair.tokens)


def _pairs(model: str, examples: Sequence[Example], lengths: Lengths) -> list[Pair]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    limits = PromptSettings(max_prompt_tokens=lengths.prompt, max_completion_tokens=lengths.answer)
    seq2seq = AutoConfig.from_pretrained(model).is_encoder_decoder
    codec = TextCodec(tokenizer, limits, encoder_decoder=seq2seq)
    draw = random.Random(0)
    pairs = {}
    for example in examples:
        prompt, answers, *_ = codec.group(example)
        # Without its last token, an answer has room for the EOS that is appended to it.
        texts = [tokenizer.decode(ids) for ids in (prompt, *(ids[:-1] for ids in answers))]
        if all(text.strip() for text in texts) and texts[1] != texts[2]:
            prompt, answers, *_ = codec.group(Example(texts[0], list(map(Completion, texts[1:]))))
            pairs[texts[0]] = Pair(*texts, list(prompt), *map(list, answers), draw.uniform(0.1, 1))
    return list(pairs.values())


@cache
def _examples(data: str | None) -> Sequence[Example]:
    """Each with two answers. What the data lacks is made up, with the lengths of dialogue."""
    draw = random.Random(0)

    def words(typical: int) -> str:
        return " ".join(draw.choices(_WORDS, k=int(typical * draw.lognormvariate(0, 0.8)) + 1))

    made_up = (Example([{"role": "user", "content": words(100)}]) for _ in range(_POOL))
    return [
        Example(one.prompt, [*one.completions, Completion(words(45)), Completion(words(45))][:2])
        for one in (upweight.read(data)[:_POOL] if data else made_up)
    ]
