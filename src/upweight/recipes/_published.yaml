# What the published A-LoL runs on small models share (Baheti et al., ICLR 2024).
method: a_lol
lora_rank: 0
lr: 2e-5
schedule: linear
weight_decay: 0.01
max_grad_norm: 1.0
batch_size: 16
eval_prompts: 10000
seed: 901
