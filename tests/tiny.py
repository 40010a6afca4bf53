"""Tiny random models and a tokenizer for them, built on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
    config = transformers.AutoConfig.for_model(
        architecture, **{**_IDS, **ARCHITECTURES[architecture], **overrides}
    )
    if auto is None:
        seq2seq = config.is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    auto.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
