# The CPU form of A-LoL. Its rewards are not the task's, nor are their range and names.
extends: _small
method: a_lol
model: distilbert/distilgpt2
select: reward
max_value: null
value_prompts: 128
