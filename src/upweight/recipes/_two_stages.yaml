# The published A-LoL runs that first train their own reference.
extends: _published
imitate: all
stages:
  - name: sft
    method: nll
    epochs: 6
    validations: 12
  - name: rl
    model: ${sft}
    epochs: 3
    validations: 6
    sampling: good_priority
    clip: 0.9
    kl_estimator: kl
    reward_scale: clamp
    value_source: generations
    value_epochs: 5
    value_lr: 2e-5
    value_batch_size: 64
    value_prompts: 10000
