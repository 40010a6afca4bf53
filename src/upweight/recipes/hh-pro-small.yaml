# PRO on HH, for a CPU.
extends: _hh_small
method: pro
steps: 16
batch_size: 4
