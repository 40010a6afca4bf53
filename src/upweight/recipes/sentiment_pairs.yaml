# DPO on pairs of a positive and a negative review. Not a published run.
task: sentiment_pairs
method: dpo
model: openai-community/gpt2
reward: sentiment
epochs: 1
seed: 901
