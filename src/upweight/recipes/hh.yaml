# A-LoL on the HH assistant, as published.
extends: _hh
method: a_lol
sampling: good_priority
shrink_steps: true
clip: 0.9
kl_estimator: kl
value_source: generations
value_epochs: 10
value_lr: 1e-5
value_batch_size: 16
value_prompts: 10000
