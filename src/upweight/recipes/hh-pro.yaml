# The published PRO baseline on HH.
extends: _hh
method: pro
sft_weight: 0.05
