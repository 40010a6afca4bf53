# The classic pipeline: supervised training on SQuAD v2, a reward model on HH, then PPO.
model: EleutherAI/gpt-neo-1.3B
chat: false
imitate: all
eval_prompts: 200
seed: 42
stages:
  - name: sft
    task: squad
    method: nll
    quantize: nf4
    lora_rank: 16
    lora_alpha: 32
    lora_dropout: 0.05
    lr: 1e-4
    schedule: cosine
    weight_decay: 0.05
    batch_size: 16
    steps: 50  # 800 questions
  - name: reward_model
    method: reward_model
    model: microsoft/deberta-v3-base
    data: Anthropic/hh-rlhf
    lora_rank: 0
    lr: 2e-5
    max_prompt_tokens: 384
    max_completion_tokens: 128
    batch_size: 4
    steps: 200  # 800 pairs
  - name: ppo
    task: squad
    method: ppo
    model: ${sft}
    quantize: nf4
    reward:
      - use: hf:${reward_model}
        name: reward_model
        output: logit
        template: "Answer the following question based on the given context.\n\nQuestion: {question}\n\nContext: {context}\n\nAnswer:  {completion}"
      - {use: exact_match, column: answers, train: false}
      - {use: token_f1, column: answers, train: false}
    lr: 1e-5
    schedule: constant
    batch_size: 1
    rollout_size: 1
    rollout_epochs: 4
    train_prompts: 1000
    epochs: 3
    temperature: 0.7
    kl_weight: 0.2
    adaptive_kl: 6
    normalize_rewards: false
