# DPO on HH, for a CPU.
extends: _hh_small
method: dpo
steps: 16
batch_size: 4
