# The published A-LoL runs that start from a model already trained on the task.
extends: _published
epochs: 4
validations: 8
sampling: good_priority
clip: 0.9
kl_estimator: kl
reward_scale: clamp
value_source: generations
value_epochs: 5
value_lr: 2e-5
value_batch_size: 64
value_prompts: 10000
