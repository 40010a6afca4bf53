# A-LoL on upvoted Reddit comments, for a CPU. Two small models stand in for the four large ones.
extends: _small_offline
task: reddit_pos
reward:
  - use: text_sim
    name: parent_similarity
  - sentiment
  - tfidf
max_prompt_tokens: 64
max_completion_tokens: 32
