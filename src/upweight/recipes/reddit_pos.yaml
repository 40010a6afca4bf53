# A-LoL on upvoted Reddit comments, as published. ToxiChat's classifier is a separate download.
extends: _two_stages
task: reddit_pos
model: microsoft/DialoGPT-medium
reward:
  - fluency
  - depth
  - updown
  - use: safe
    model: ./DGPT_medium_OC_S_and_SBF_offensive_e2
  - tfidf
