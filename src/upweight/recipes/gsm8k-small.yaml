# Supervised training on GSM8K, for a CPU.
extends: _small
task: gsm8k
method: nll
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_prompt_tokens: 160
max_completion_tokens: 96
select: perplexity
lr: 3e-4
steps: 16
batch_size: 4
validations: 1
eval_prompts: 8
