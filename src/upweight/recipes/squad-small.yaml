# The classic pipeline, for a CPU. The reward model learns from the pairs that `prepare` writes.
extends: _small
model: google/flan-t5-small
chat: false
prompt_template: "{prompt}\n\nAnswer:"  # the question last, since a long prompt loses its beginning
max_prompt_tokens: 224
max_completion_tokens: 12
eval_prompts: 64
imitate: all
stages:
  - name: sft
    task: squad
    method: nll
    steps: 50
  - name: reward_model
    method: reward_model
    model: distilbert/distilbert-base-uncased
    data: ${data}/pairs
    max_prompt_tokens: 20  # It reads little more than the question and the answer.
    batch_size: 16
    steps: 120
    val: none
    eval_prompts: 256
  - name: ppo
    task: squad
    method: ppo
    model: ${sft}
    reward:
      - use: hf:${reward_model}
        name: reward_model
        output: logit
      - {use: exact_match, column: answers, train: false}
      - {use: token_f1, column: answers, train: false}
    lr: 2e-4
    steps: 24
    samples: 2
    rollout_size: 16
    rollout_epochs: 2
    temperature: 0.7
