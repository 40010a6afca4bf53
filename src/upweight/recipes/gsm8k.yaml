# Supervised training on GSM8K's worked solutions. Not a published run.
task: gsm8k
method: nll
model: Qwen/Qwen2.5-1.5B-Instruct
epochs: 2
batch_size: 16
lr: 2e-4
quantize: none
seed: 901
