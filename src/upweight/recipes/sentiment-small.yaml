# A-LoL on reviews of both kinds, for a CPU. It trains on their labels; the classifier only measures.
extends: _small_two_stages
task: sentiment
chat: false
value_source: logs
max_prompt_tokens: 32
max_completion_tokens: 32
train_prompts: 1500
eval_prompts: 300
