# What the published runs on HH share: LLaMA-7B in 4 bits, continuing a supervised adapter.
task: hh
model: timdettmers/qlora-hh-rlhf-7b
base_model: huggyllama/llama-7b
tokenizer: huggyllama/llama-7b
quantize: nf4
activation_checkpointing: true
optimizer: paged_adamw
lr: 2e-4
schedule: constant
adam_epsilon: 1e-6
max_grad_norm: 0.3
batch_size: 16
steps: 9000
eval_every: 900
eval_prompts: 10000
select: reward
seed: 901
