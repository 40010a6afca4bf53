# GRPO on GSM8K, for a CPU. A model this small is seldom right, so word overlap with the worked
# solution is rewarded too. Without it nearly every group would tie at zero.
extends: gsm8k-small
method: grpo
reward:
  - numeric
  - use: token_f1
    name: solution_overlap
select: reward
max_completion_tokens: 64
samples: 4
batch_size: 2
steps: 8
kl_weight: 0
