# A-LoL on reviews of both kinds, with their labels as the rewards. Not a published run.
task: sentiment
method: a_lol
model: openai-community/gpt2
chat: false
epochs: 3
batch_size: 16
lr: 2e-4
quantize: none
seed: 901
