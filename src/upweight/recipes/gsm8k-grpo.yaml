# GRPO on GSM8K, rewarding the right final number. Not a published run.
task: gsm8k
method: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
samples: 8
batch_size: 16
steps: 500
lr: 1e-5
schedule: constant
warmup_steps: 10
kl_weight: 0
quantize: none
eval_every: 50
seed: 901
