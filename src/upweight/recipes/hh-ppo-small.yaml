# PPO on HH, for a CPU.
extends: _hh_small
method: ppo
steps: 16
rollout_size: 16
rollout_epochs: 2
max_completion_tokens: 24
