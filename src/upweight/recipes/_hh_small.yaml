# What the CPU forms on HH share. A search reranker stands in for the 1.4B reward model.
extends: _small
task: hh
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: null  # the model's own
reward:
  - use: hf:cross-encoder/ms-marco-MiniLM-L6-v2
    name: relevance
    template: '{bare_prompt}'
    pair_template: '{completion}'
    output: probability
    max_tokens: 128
max_prompt_tokens: 64
max_completion_tokens: 32
lr: 3e-4
eval_prompts: 16
