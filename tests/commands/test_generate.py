import pytest
import tiny
import torch
import toy
import transformers
from using import SMALL, rows

import upweight

PROMPTS = ["the film was very", "a", "the plot", "a", "is the film very good ?"]


@pytest.fixture
def generate(shell):
    toy.write("asked.jsonl", [{"question": prompt, "id": n} for n, prompt in enumerate(PROMPTS)])
    outs = (f"out{n}.jsonl" for n in range(9))

    def run(flags="", data="asked.jsonl"):
        shell(f"generate --model tiny --data {data} --out {(out := next(outs))} {SMALL} {flags}")
        return rows(out)

    return run


def test_answers_are_greedy_and_in_the_order_of_the_rows(generate):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("tiny"), tiny.tokenizer()

    def greedy(prompt):
        ids = torch.tensor([tokenizer.encode(prompt)])
        answer = model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode([token for token in answer if token > 1])

    written = [(row["id"], row["prompt"], row["completion"].strip()) for row in generate()]
    assert written == [(n, prompt, greedy(prompt)) for n, prompt in enumerate(PROMPTS)]


def test_samples_follow_their_prompt_and_the_seed(generate):
    sampled = generate("--samples 3")
    assert [row["prompt"] for row in sampled] == [prompt for prompt in PROMPTS for _ in range(3)]
    assert len({row["completion"] for row in sampled if row["prompt"] == "a"}) > 3
    assert generate("--samples 3") == sampled != generate("--samples 3 --seed 1")


def test_a_stop_string_ends_an_answer(generate):
    whole = [row["completion"] for row in generate("--temperature 1")]
    stop = max(whole, key=len).split()[1]
    cut = [row["completion"] for row in generate(f"--temperature 1 --stop '{stop}'")]
    assert cut == [text.partition(stop)[0] for text in whole]


@pytest.mark.parametrize(
    "old",
    [
        {"response": "yes", "stars": 5, "rating": 4},
        {"chosen": "yes", "rejected": "no", "score_chosen": 2, "score_rejected": 1},
        {"completion": "yes", "label": False},
    ],
)
def test_old_answers_and_their_scores_do_not_pass_for_the_new(generate, old):
    [row] = generate(data=toy.write("old.jsonl", [{"prompt": "a", "id": 7, **old}]))
    [example] = upweight.read("out0.jsonl")
    [answer] = example.completions
    assert (answer.text, answer.reward, answer.rejected) == (row["completion"], None, False)
    assert row["id"] == 7


def test_the_output_can_be_scored_and_trained_on(shell, generate):
    chats = [{"messages": [{"role": "user", "content": row["prompt"]}]} for row in toy.prompts(8)]
    generated = generate("--samples 3", toy.write("chats.jsonl", chats))
    shell("score out0.jsonl --reward length,unit=characters --out scored.jsonl")
    assert [r["reward"] for r in rows("scored.jsonl")] == [
        len(row["completion"].strip()) for row in generated
    ]
    printed = shell(f"train --method wbc --model tiny --data scored.jsonl --out run {SMALL}")
    assert "24 rows, 8 prompts, 24 answers" in printed
