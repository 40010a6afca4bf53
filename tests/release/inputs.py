"""The models, data and rewards that the recording starts from. Tests use the stored copies."""

import json
import random
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_NICE = ["good", "great", "fun"]
_OTHER = ["bad", "dull", "long", "no", "."]
_TOPICS = ["the", "film", "plot", "was", "very"]
_WORDS = ["<eos>", "<bos>", "<unk>", *_NICE, *_OTHER, *_TOPICS, "?", ":", "A", "B", "yes"]
_IDS = {"vocab_size": len(_WORDS), "pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 1}
_MODELS = {
    "llama": {
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.3,
    },
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3},
    "t5": {
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 1,
    },
}
_CHAT = (
    "{% for turn in messages %}{{ turn.content }} "
    "{{ eos_token if turn.role == 'assistant' else '?' }} {% endfor %}"
    "{{ ':' if add_generation_prompt }}"
)
_REWARDS = """\
WORTH = {"good": 0.9, "great": 1.0, "fun": 0.7, "bad": 0.0, "dull": 0.15, "film": 0.45}


def worth(text):
    words = (text if isinstance(text, str) else text[0]["content"]).split()
    return sum(WORTH.get(word, 0.3) for word in words) / (len(words) + 0.5)


def nice(completions):
    return [worth(text) for text in completions]


def each_sentence(sentences):
    return [{"sentences": [worth(text) for text in answer]} for answer in sentences]
"""
_STAGES = """\
model: inputs/llama
device: cpu
dtype: float32
reward: inputs/rewards.py:nice
max_completion_tokens: 5
lora_rank: 2
batch_size: 2
steps: 4
validations: 1
lr: 0.02
adam_epsilon: 1e-4
rounds: 2
stages:
  - {name: problems, command: prepare, task: gsm8k}
  - name: sft
    method: sft
    data: ${problems}
    val: none
  - name: drafts
    command: generate
    repeat: true
    model: ${tuned|sft}
    data: inputs/prompts.jsonl
    samples: 2
  - name: tuned
    repeat: true
    method: a_reg
    model: ${tuned|sft}
    data: ${drafts}
    val: none
    test: inputs/test.jsonl
  - name: exam
    command: evaluate
    model: ${tuned}
    data: ${problems}
"""


def write(folder):
    (folder / "gsm8k").mkdir(parents=True)
    (folder / "stages.yaml").write_text(_STAGES)
    for architecture in _MODELS:
        _save_model(folder / architecture, architecture)
    (folder / "rewards.py").write_text(_REWARDS)
    for name, rows in _data().items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _save_model(folder, architecture):
    config = transformers.AutoConfig.for_model(architecture, **_IDS, **_MODELS[architecture])
    seq2seq = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(_WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.decoder = decoders.WordPiece(cleanup=False)
    special = {"eos_token": "<eos>", "pad_token": "<eos>", "bos_token": "<bos>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", chat_template=_CHAT, **special
    ).save_pretrained(folder)


def _data():
    draws = random.Random(0)
    prompts = [" ".join(words) for size in (1, 2, 3) for words in product(_TOPICS, repeat=size)]
    draws.shuffle(prompts)
    train, val, test = prompts[:10], prompts[30:34], prompts[40:45]

    def answer(words=_NICE + _OTHER):
        return " ".join(draws.choices(words, k=draws.randint(1, 7)))  # The longest are cut off.

    def rating(text):
        share = fmean(word in _NICE for word in text.split())
        return round(0.8 * share + 0.2 * draws.random(), 3)

    def logs(prompts, counts):
        texts = [(prompt, answer()) for prompt in prompts for _ in range(draws.choice(counts))]
        return [{"prompt": p, "completion": text, "reward": rating(text)} for p, text in texts]

    def pairs(prompts):
        return [{"prompt": p, "chosen": answer(_NICE), "rejected": answer(_OTHER)} for p in prompts]

    def sums(prompts):
        return [{"question": p, "answer": f"{answer()} <<1+1=2>>\n#### 2"} for p in prompts]

    def chat(row):
        earlier = [{"role": "user", "content": "plot"}, {"role": "assistant", "content": "no"}]
        turns = earlier * (len(row["prompt"]) % 2) + [{"role": "user", "content": row["prompt"]}]
        reply = {"role": "assistant", "content": row["completion"]}
        return {"messages": [*turns, reply], "reward": row["reward"]}

    return {
        "prompts": [{"prompt": prompt} for prompt in train],
        "logs": logs(train, (2, 3, 4)),
        "singles": logs(prompts[:24], (1,)),
        "texts": [{"prompt": prompt, "completion": answer()} for prompt in train],
        "chats": [chat(row) for row in logs(prompts[:30], (2, 3))],
        "pairs": pairs(prompts[:30]),
        "val": logs(val, (2,)),
        "val_pairs": pairs(val),
        "test": logs(test, (1,)),
        "gsm8k/train": sums(prompts[:20]),
        "gsm8k/test": sums(test),
    }
