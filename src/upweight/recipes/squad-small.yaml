# The classic pipeline, for a CPU: a few demonstrations, more comparisons, and still more prompts.
extends: _small
model: google/flan-t5-base
chat: false
max_prompt_tokens: 1024
max_completion_tokens: 16
batch_size: 16
val: none  # The last model is kept.
eval_prompts: 128
imitate: all
stages:
  - name: sft
    task: squad
    method: nll
    train_prompts: 16
    steps: 20  # A model that has them by heart gives too few different answers to compare.
  - name: samples
    command: generate
    model: ${sft}
    split: train
    samples: 2
    temperature: 1
  - name: scored  # F1 stands in for people who compare the two answers.
    command: score
    data: ${samples}
    reward: [{use: token_f1, column: answers}]
    exact_match_rule: squad
  - name: reward_model
    method: reward_model
    model: deepset/roberta-base-squad2
    data: ${scored}
    prompt_template: null
    reward_loss: ranking
    reward_templates: ["{question} {completion}", "{context}"]
    batch_size: 8
    lr: 5e-4
    epochs: 1
  - name: ppo
    task: squad
    method: ppo
    model: ${sft}
    reward:
      - {use: "hf:${reward_model}", name: reward_model, dtype: bfloat16}
      - {use: token_f1, column: answers, train: false}
      - {use: exact_match, column: answers, train: false}
    steps: 24
    lr: 3e-4
    warmup_steps: 4  # Larger first steps can end all abstaining, and then it is never tried again.
    samples: 6
    rollout_size: 16
    rollout_epochs: 1
    kl_weight: 0.05
