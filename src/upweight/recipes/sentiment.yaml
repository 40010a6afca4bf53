# A-LoL on reviews of both kinds, with their labels as the rewards. Not a published run.
task: sentiment
method: a_lol
model: openai-community/gpt2
epochs: 3
seed: 901
