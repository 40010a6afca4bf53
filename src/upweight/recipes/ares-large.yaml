# ARES with the large model.
extends: ares
model: declare-lab/flan-alpaca-large
stages:
  - name: ppo
    batch_size: 8  # 32 answers
    rollout_epochs: 5
    whiten_advantages: false
