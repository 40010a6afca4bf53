# The published DPO baseline on HH.
extends: _hh
method: dpo
beta: 0.1
