# The published PPO baseline on HH: 1,000 rollouts of 16 prompts, each used for 4 updates.
extends: _hh
method: ppo
lr: 2e-5
steps: 4000
eval_every: 400
rollout_size: 16
rollout_epochs: 4
top_p: 0.95
kl_weight: 0.2
adaptive_kl: 6
normalize_rewards: true
