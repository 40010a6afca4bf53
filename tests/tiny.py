"""Tiny random models and a tokenizer for them, built on the spot."""

import copy
import hashlib
from functools import partial
from pathlib import Path

import torch
import toy
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from upweight.data.records import Group, Picture

WORDS = "good bad film plot the a was is very and not great dull fun long short yes no . ? :"
SPECIAL = ["<eos>", "<bos>", "<unk>"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *WORDS.split()])}

_IDS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 1}
_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}
_WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {**_LLAMA_LIKE, "num_experts_per_tok": 2}
_GEMMA4 = {
    **_LLAMA_LIKE,
    "sliding_window": 4,
    "num_hidden_layers": 3,  # The last reads the keys and values of an earlier one.
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.0,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4}
_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.2},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 4,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
    },
    "gpt_neox": {**_ENCODER, "intermediate_size": 64, "initializer_range": 0.2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "llama": _LLAMA_LIKE,
    "mistral": {**_LLAMA_LIKE, "sliding_window": 4},
    "qwen2": {**_LLAMA_LIKE, **_WINDOWED, "use_sliding_window": True},
    "qwen3": _LLAMA_LIKE,
    "phi3": _LLAMA_LIKE,
    "olmo2": _LLAMA_LIKE,
    "smollm3": _LLAMA_LIKE,
    "gemma": _LLAMA_LIKE,
    "gemma2": {
        **_LLAMA_LIKE,
        **_WINDOWED,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {**_LLAMA_LIKE, **_WINDOWED},
    "gemma4_text": {**_GEMMA4, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 32}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4,
    # Its queries grow with their position, from the fifth on.
    "ministral3": {**_LLAMA_LIKE, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5}},
    "qwen3_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": {**_ROUTED, "num_local_experts": 4, "sliding_window": 4},
    "gpt_oss": {**_ROUTED, **_WINDOWED, "num_local_experts": 4, "rope_parameters": _YARN},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": {
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "max_position_embeddings": 128,
        "decoder_start_token_id": 1,
        "forced_eos_token_id": None,
        "init_std": 0.2,
    },
    "bert": {**_ENCODER, "intermediate_size": 64, "max_position_embeddings": 128},
}


def tokenizer():
    """One token per word. Pad equals EOS, as in GPT-2."""
    words = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.decoder = decoders.WordPiece(cleanup=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="<eos>",
        pad_token="<eos>",
        bos_token="<bos>",
        unk_token="<unk>",
    )


def save(folder, architecture="gpt2", *, auto=None, seed=0, **overrides):
    """Save a language model, or what `auto` builds, with the tokenizer. Returns the folder."""
    options = copy.deepcopy({**_IDS, **ARCHITECTURES[architecture], **overrides})
    config = transformers.AutoConfig.for_model(architecture, **options)
    if auto is None:
        seq2seq = config.is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    auto.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def policy(folder, train=None, **settings):
    """A policy in fp32. With `train`, a dict of adapter settings, it can be trained."""
    from upweight.models.build import build_policy
    from upweight.models.storage.source import ModelSource
    from upweight.settings.commands import LoadSettings
    from upweight.settings.model import AdapterSettings

    usual = {"model": folder, "dtype": "float32", "device": toy.DEVICE}
    parsed = LoadSettings.parse(usual | settings)
    training = None if train is None else AdapterSettings.parse(train)
    torch.manual_seed(0)
    return build_policy(ModelSource.find(parsed), parsed, parsed, training)


def nudge(model, seed=0, size=0.05):
    """Move every trainable weight, as training would. A new adapter's B is then not zero."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn(weight.shape, generator=generator).to(weight)


def groups(*lengths, seed=0):
    """Random ids, the pad id among them. Each of `lengths` is (prompt, answer, answer, ...)."""
    generator = torch.Generator().manual_seed(seed)
    rows = [
        [torch.randint(len(VOCABULARY), [n], generator=generator).tolist() for n in group]
        for group in lengths
    ]
    return [Group(prompt, answers) for prompt, *answers in rows]


def log_softmaxes(model, groups, temperature=1.0):
    """[tokens, vocabulary] for each answer, from transformers alone, one row at a time."""
    rows, tensor = [], partial(torch.tensor, device=model.device)
    for prompt, answers, *_ in groups:
        for answer in answers:
            if model.config.is_encoder_decoder:
                ids, labels = tensor([prompt]), tensor([answer])
                masks = {"attention_mask": ids >= 0, "decoder_attention_mask": labels >= 0}
                logits = model(input_ids=ids, labels=labels, **masks).logits[0]
            else:
                logits = model(input_ids=tensor([[*prompt, *answer]])).logits
                logits = logits[0, len(prompt) - 1 : -1]
            rows.append((logits.float() / temperature).log_softmax(-1))
    return rows


def logprobs(model, groups, temperature=1.0):
    """What `Policy.logprobs` should give."""
    answers = [answer for _, answers, *_ in groups for answer in answers]
    rows = log_softmaxes(model, groups, temperature)
    return [row[range(len(answer)), answer] for row, answer in zip(rows, answers, strict=True)]


def gradients(model, logprobs):
    """By name, of a sum in which every token has another weight."""
    flat = torch.cat(list(logprobs))
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    loss = (flat * torch.linspace(-1, 2, len(flat), device=flat.device)).mean()
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)


def untie_head(folder):
    """Give a saved T5 a head of its own, as Flan-T5 has. transformers builds only tied ones."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder)
    return folder


_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
    "initializer_range": 0.2,
}
_SQUARE = {"size": {"height": 8, "width": 8}}
_TURNS = (
    "{% for turn in messages %}{% for part in turn.content %}{{ part.text or 'MARK' }} {% endfor %}"
    "{{ '?' if turn.role == 'user' else eos_token }} {% endfor %}"
)


def picture(path, colour, size=(8, 8), name=None):
    """Write an image of one colour, and return it as the reader would."""
    Image.new("RGB", size, colour).save(path)
    return Picture(hashlib.sha256(Path(path).read_bytes()).hexdigest(), str(path), name=name)


def save_vision(folder, seed=0):
    """A vision model for --image-features."""
    torch.manual_seed(seed)
    transformers.ViTModel(transformers.ViTConfig(**_TOWER)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(**_SQUARE).save_pretrained(folder)
    return str(folder)


def save_vlm(folder, architecture="idefics3", seed=0):
    """A vision-language model with its processor: idefics3, llava or gemma3."""
    words, mark = tokenizer(), "<boi>" if architecture == "gemma3" else "<image>"
    template = {"chat_template": _TURNS.replace("MARK", mark)}
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    words._set_model_specific_special_tokens(names)
    words.add_tokens(list(names.values()), special_tokens=True)
    text, options = {"model_type": "llama", **_LLAMA_LIKE}, {"vision_config": dict(_TOWER)}
    if architecture == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        words.add_tokens(["<global-img>", *tiles], special_tokens=True)
        pixels = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
        )
        processor = transformers.Idefics3Processor(pixels, words, image_seq_len=4, **template)
        options |= {"scale_factor": 1, "image_token_id": words.image_token_id}
    elif architecture == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
        processor = transformers.LlavaProcessor(
            pixels, words, 4, "default", num_additional_image_tokens=1, **template
        )
        options |= {"image_token_index": words.image_token_id, "vision_feature_layer": -1}
    else:
        pixels = transformers.Gemma3ImageProcessorPil(**_SQUARE)
        processor = transformers.Gemma3Processor(pixels, words, image_seq_length=4, **template)
        text = dict(ARCHITECTURES["gemma3_text"])
        options |= {"image_token_index": words.image_token_id, "mm_tokens_per_image": 4}
    text |= _IDS | {"vocab_size": len(words)}
    config = transformers.AutoConfig.for_model(architecture, text_config=text, **options)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    nudge(model, seed)  # Gemma's projector starts at zero.
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
