# DPO on pairs of a positive and a negative review, for a CPU.
extends: _small
task: sentiment_pairs
method: dpo
model: distilbert/distilgpt2
chat: false
max_prompt_tokens: 16
max_completion_tokens: 32
steps: 80
eval_prompts: 128
