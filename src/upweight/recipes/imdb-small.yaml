# A-LoL on positive reviews, for a CPU. Only the continuation is scored, and only for sentiment.
extends: _small_offline
task: imdb
chat: false
reward:
  - use: sentiment
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
max_prompt_tokens: 24
max_completion_tokens: 20
steps: 80
batch_size: 16
eval_prompts: 96
