# A-LoL on Wizard of Wikipedia, for a CPU. Similarity stands in for the faithfulness critic.
extends: _small_offline
task: wow
reward:
  - use: text_sim
    name: knowledge_similarity
    template: '{knowledge}'
  - tfidf
max_prompt_tokens: 96
max_completion_tokens: 32
