# A-LoL on DailyDialog, for a CPU. Similarity to the dialogue stands in for fluency.
extends: _small_offline
task: dailydialog
reward:
  - use: text_sim
    name: context_similarity
  - tfidf
select: perplexity
max_prompt_tokens: 80
max_completion_tokens: 24
