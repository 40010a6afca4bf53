# A-LoL on XSum, for a CPU. The instruction comes last, since a long prompt loses its beginning.
extends: _small_offline
task: xsum
model: google/flan-t5-small
chat: false
prompt_template: "{prompt}\n\nSummarize this article in one sentence."
reward:
  - use: text_sim
    model: sentence-transformers/all-MiniLM-L6-v2
    max_tokens: 128
metrics: [rouge]
max_prompt_tokens: 192
max_completion_tokens: 32
steps: 24
eval_prompts: 24
