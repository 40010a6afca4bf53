# A-LoL on IWSLT, for a CPU. Word overlap with the human translation is reported beside the
# task's own reward, which copying the English would satisfy.
extends: _small_offline
task: iwslt
model: google/flan-t5-small
chat: false
reward:
  - use: text_sim
    model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  - use: token_f1
    train: false
metrics: [bleu]
max_prompt_tokens: 48
max_completion_tokens: 48
steps: 60
