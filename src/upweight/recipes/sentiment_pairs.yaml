# DPO on pairs of a positive and a negative review. Not a published run.
task: sentiment_pairs
method: dpo
model: openai-community/gpt2
chat: false
reward: sentiment
epochs: 1
batch_size: 16
lr: 2e-4
quantize: none
seed: 901
