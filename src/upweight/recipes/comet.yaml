# A-LoL on COMET, as published. The three folders come from the Symbolic Knowledge Distillation
# release: put them in the working folder, or name others by flag.
extends: _one_stage
task: comet
model: ./comet-distill
chat: false
tokenizer: ./comet-distill-tokenizer
reward:
  - use: p_valid_model
    model: ./comet-critic
epochs: 1
validations: 16
