# What the CPU forms share: few updates, short texts, few held-out prompts, greedy decoding.
steps: 40
batch_size: 8
lr: 1e-3
lora_rank: 8
quantize: none
validations: 2
eval_prompts: 32
beams: 1
repetition_penalty: 1.0
metrics: []
seed: 901
