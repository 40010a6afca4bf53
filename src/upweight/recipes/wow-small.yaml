# A-LoL on Wizard of Wikipedia, for a CPU. An entailment model stands in for the faithfulness critic.
extends: _small_two_stages
task: wow
reward:
  - {use: faithdial, name: entailed, model: cross-encoder/nli-MiniLM2-L6-H768}
  - tfidf
max_value: 2
max_prompt_tokens: 96
max_completion_tokens: 40
