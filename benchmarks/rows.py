"""The benchmark's rows, and the settings to try for each peer."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from work import ONLINE, Lengths

OURS, BASELINE = "upweight", "baseline"
PEERS = {
    "trl": "TRL",
    "liger": "TRL with Liger",
    "continuous": "TRL with Liger and continuous batching",
    "unsloth": "Unsloth",
    "trl_ppo": "TRL's last PPO",
    "published": "The published loop",
    "generate": "`generate`",
    "plain": "Our plain engine",
    BASELINE: "The baseline",
}
SHAPES = {
    "1.5b": {
        **{"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28},
        **{"num_attention_heads": 12, "num_key_value_heads": 2},
        **{"vocab_size": 151936, "tie_word_embeddings": True},
    },
    "8b": {
        **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
        **{"num_attention_heads": 32, "num_key_value_heads": 8},
        **{"vocab_size": 128256, "tie_word_embeddings": False},
    },
}
"""Random Llamas with the sizes of Qwen2.5-1.5B and Llama 3 8B."""


@dataclass(frozen=True)
class Row:
    """A piece of work, and the peer to time beside upweight on it."""

    title: str
    method: str
    peer: str | None
    batch: int
    """Answers or pairs in an update, or prompts in a rollout, at `--size 1`."""
    updates: int = 2
    samples: int = 1
    warmup: int = 0
    lengths: Lengths = Lengths()  # noqa: RUF009 (it is immutable)
    longest_prompt: int | None = None
    """In tokens. Examples with longer ones are not chosen."""
    lora: bool = True
    nf4: bool = False
    dtype: str | None = None
    model: str = "causal"
    """Or seq2seq, shallow, or one of `SHAPES`, which runs on made-up text of the full lengths."""
    vocabulary: int | None = None
    cold: bool = False
    """Timed from the start of a new Python process."""
    settings_of: str | None = None
    """The row whose peer's settings it takes, in place of a search of its own."""

    @property
    def batches(self) -> int:
        """An online method makes all its updates on one rollout."""
        return 1 if self.method in ONLINE else self.updates


_SFT = Row("Supervised", "sft", "trl", 8)
_VARIANT = replace(_SFT, batch=4, settings_of="sft")
_GRPO = Row("GRPO, long prompts", "grpo", "trl", 4, 1, samples=8)
_OPENED = replace(_SFT, updates=1, lengths=Lengths(1640, opening=1000))
_ALONE = replace(_SFT, peer=None, updates=1, batch=4, model="shallow")
ROWS = {
    "sft": _SFT,
    "a_lol": Row("A-LoL, reference included", "a_lol", "published", 8),
    "dpo": Row("DPO, reference included", "dpo", "trl", 4),
    "grpo": _GRPO,
    "grpo_short": replace(_GRPO, title="GRPO, short prompts", batch=2, longest_prompt=64),
    "opening_1k": replace(_OPENED, title="Supervised, after a shared opening", batch=16),
    "opening_2k": replace(
        _OPENED, title="The same, longer", batch=32, lengths=Lengths(2640, opening=2000)
    ),
    "opening_grpo": replace(
        _GRPO, title="GRPO, after a shared opening", lengths=_OPENED.lengths, settings_of="grpo"
    ),
    "turns": replace(
        _OPENED, title="Supervised, rewritten turns", batch=12, lengths=Lengths(4096, turns=6)
    ),
    "ppo": Row("PPO, sampling and updates", "ppo", "trl_ppo", 8),
    "sample": Row("Sampling", "sample", "generate", 4, 0, samples=8),
    "t5": Row("PPO, encoder-decoder", "ppo", "plain", 4, samples=4, model="seq2seq"),
    "full": replace(_VARIANT, title="Supervised, all weights", lora=False),
    "nf4": replace(_VARIANT, title="Supervised, NF4", nf4=True),
    "fp32": replace(_VARIANT, title="Supervised, fp32", dtype="float32"),
    "startup": replace(_VARIANT, title="Start to first update", batch=1, updates=1, cold=True),
    **{f"vocabulary_{n}k": replace(_ALONE, vocabulary=1000 * n) for n in (50, 100, 150)},
    **{f"tokens_{n}x": replace(_ALONE, batch=2 * n) for n in (1, 2, 4, 8)},
}

_LONG = {"completions": Lengths(256, 2048, 1024), "prompts": Lengths(4096, 256, 256)}
_LONG["opening"] = Lengths(2256, 128, 128, opening=2000)
_ON_A_GPU = [
    *(Row("Supervised", "sft", peer, 16, 4) for peer in ("liger", "unsloth")),
    Row("DPO", "dpo", "liger", 8, 4),
    *(Row("GRPO", "grpo", peer, 8, 2, samples=8) for peer in ("liger", "continuous")),
]
ROWS |= {
    f"gpu_{shape}_{row.method}_{long}_{row.peer}": replace(
        row,
        title=f"{row.title}, {shape.upper()}, long {long}",
        warmup=1,
        lengths=_LONG[long],
        model=shape,
    )
    for shape, row, long in product(SHAPES, _ON_A_GPU, _LONG)
}


def first_settings(row: Row) -> dict[str, Any]:
    """Where the search for the peer's settings starts. At a GPU's sizes that must fit in memory."""
    if row.model not in SHAPES:
        return {}
    continuous = {"continuous_batching": 8192} if row.peer == "continuous" else {}
    liger = {} if row.peer == "unsloth" else {"use_liger_kernel": True}
    return {"gradient_checkpointing": True} | liger | continuous


def candidates(row: Row, answers: int) -> list[list[dict[str, Any]]]:
    """Rounds of changes to a peer's settings, each tried on the winner of the round before.

    The start is one of an update's `answers` a pass, SDPA attention and one call of `generate`.
    """
    sizes = sorted({size for size in (2, 4, 16, answers) if size > 1 and answers % size == 0})
    wider = [{"micro_batch": size} for size in sizes]
    if row.model in SHAPES:
        precomputed = [{"precompute_ref_log_probs": True}] * (row.method == "dpo")
        return [[{"gradient_checkpointing": False}], wider, precomputed]
    continuous = [{"continuous_batching": tokens} for tokens in (256, 1024)]
    eager = [{"attention": "eager"}]
    return {
        "sft": [[*wider, {"micro_batch": answers, "padding_free": True}], eager],
        "dpo": [wider, [{"precompute_ref_log_probs": True}], eager],
        "grpo": [wider, continuous, eager],
        "ppo": [wider, eager],
        "sample": [
            [{"prompts_at_once": 1}, {"cache_implementation": "static"}, *continuous],
            eager,
        ],
    }.get(row.method, [])
