# A-LoL on positive IMDB reviews, as published.
extends: _two_stages
task: imdb
model: openai-community/gpt2
chat: false
reward:
  - use: fluency
    template: '{prompt} {completion}'
  - use: sentiment
    model: lvwerra/distilbert-imdb
    template: '{prompt} {completion}'
