# The published order of A-LoL, for a CPU: imitate all the data, then go on against that reference.
extends: _small
method: a_lol
model: distilbert/distilgpt2
imitate: all
batch_size: 16
steps: 60
lr: 5e-4
val: none  # The last model is kept.
eval_prompts: 500
select: null
stages:
  - name: sft
    method: nll
    lr: 1e-3
  - name: rl
    model: ${sft}
