# A-LoL on DailyDialog, for a CPU. Similarity to the dialogue stands in for fluency.
extends: _small_two_stages
task: dailydialog
reward:
  - {use: text_sim, name: context_similarity}
  - tfidf
  - {use: text_sim, name: reply_similarity, template: "{gold}", train: false}
max_value: 2
max_prompt_tokens: 80
max_completion_tokens: 32
train_prompts: 1000
eval_prompts: 300
