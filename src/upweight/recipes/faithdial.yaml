# A-LoL on FaithDial, as published. TF-IDF is fitted on Wizard of Wikipedia all the same.
extends: wow
task: faithdial
reward:
  - fluency
  - faithdial
  - depth
  - use: tfidf
    corpus: ${data}/wow/train.jsonl
