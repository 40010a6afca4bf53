"""The work that every contender does, and how each reports on it."""

import json
import random
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, ANSWER_TOKENS = 640, 128
LORA_RANK, LORA_ALPHA, LEARNING_RATE = 16, 32, 2e-4
A_LOL_EXAMPLES, A_LOL_BATCH, A_LOL_CLIP = 32, 16, 0.9
DPO_PAIRS, DPO_BATCH, DPO_BETA = 16, 8, 0.1
GRPO_PROMPTS, GRPO_SAMPLES, GRPO_TOKENS = 4, 8, 64


@dataclass(frozen=True)
class Pair:
    """Plain text, already templated and cut, so that all contenders get the same tokens."""

    prompt: str
    chosen: str
    rejected: str
    advantage: float


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_gigabytes: float
    first_loss: float


def make_pairs(data: str | None) -> list[Pair]:
    """From a file of chosen and rejected answers, or made up with dialogue-like lengths."""
    from transformers import AutoTokenizer

    import upweight
    from upweight.data.tokens import TextCodec
    from upweight.settings.prompts import PromptSettings

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    limits = PromptSettings(max_prompt_tokens=PROMPT_TOKENS, max_completion_tokens=ANSWER_TOKENS)
    codec = TextCodec(tokenizer, limits, encoder_decoder=False)
    draw = random.Random(0)

    def made_up() -> upweight.Example:
        def words(typical: int) -> str:
            count = int(typical * draw.lognormvariate(0, 0.8)) + 1
            return " ".join(draw.choices(["river", "stone", "light", "paper", "the"], k=count))

        answers = [upweight.Completion(words(45)) for _ in range(2)]
        return upweight.Example([{"role": "user", "content": words(100)}], answers)

    examples = upweight.read(data) if data else [made_up() for _ in range(A_LOL_EXAMPLES)]
    groups = [codec.group(e) for e in examples if len(e.completions) > 1][:A_LOL_EXAMPLES]
    if len(groups) < A_LOL_EXAMPLES:
        sys.exit(f"{data} needs {A_LOL_EXAMPLES} prompts with two answers each.")
    return [
        # Without its last token, an answer has room for the EOS that every contender appends.
        Pair(*map(tokenizer.decode, (prompt, first[:-1], second[:-1])), draw.uniform(0.1, 1))
        for prompt, (first, second, *_) in groups
    ]


def vowel_share(completions: list[str], **_: Any) -> list[float]:
    """A reward that costs no time, and differs between answers."""
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


def compete(contenders: dict[str, Callable[..., Callable[[], float]]]) -> None:
    """Run as `FILE WORK PAIRS RESULT [OPTION]`. A contender loads its models, then returns the
    function to time, which trains and gives the first update's loss.
    """
    import torch

    work, pairs_file, result_file, *options = sys.argv[1:]
    pairs = [Pair(**pair) for pair in json.loads(Path(pairs_file).read_text())]
    train = contenders[work](pairs, Path(result_file).parent, *map(int, options))
    began = time.perf_counter()
    first_loss = train()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    result = Result(time.perf_counter() - began, peak / 1e9, first_loss)
    Path(result_file).write_text(json.dumps(asdict(result)))
