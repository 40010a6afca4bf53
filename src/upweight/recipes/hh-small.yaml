# A-LoL on the rewards stored with HH, for a CPU.
extends: _hh_small
method: a_lol
steps: 16
value_source: logs
value_prompts: 128
