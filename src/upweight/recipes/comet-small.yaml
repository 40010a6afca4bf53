# A-LoL on COMET, for a CPU. Similarity to the event stands in for the critic.
extends: _small_offline
task: comet
chat: false
reward:
  - use: text_sim
    name: event_similarity
    template: '{head}'
max_prompt_tokens: 48
max_completion_tokens: 12
steps: 60
batch_size: 16
