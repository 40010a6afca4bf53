# ARES for a CPU, with a local judge and teacher. --data is ScienceQA's own folder.
extends: ares
model: google/flan-t5-small
image_features: facebook/dinov2-small
resplit: true
limit: 256
literal_newlines: false
max_prompt_tokens: 192
eval_prompts: 40
stages:
  - name: sft
    reward: &rewards
      - {use: "judge:hf:google/flan-t5-small", sentences: true, rubric: ares, column: right_answer}
      - {use: text_sim, template: "{gold}", train: false}
    max_completion_tokens: 48
    steps: 32
    lr: 5e-4
  - name: ppo
    reward: *rewards
    max_completion_tokens: 48
    steps: 16
    samples: 2
    batch_size: 4
    rollout_size: 24
    rollout_epochs: 1
    lr: 5e-5
    critic: shared
  - name: drafts
    max_prompts: 48
  - name: corrections
    teacher: hf:google/flan-t5-base
  - name: corrected
    reward: *rewards
    max_completion_tokens: 48
    steps: 6
    lr: 1e-4
  - name: answers
    max_prompt_tokens: 224
    max_completion_tokens: 10
    eval_prompts: 256
    lora_rank: 8
    lora_alpha: 16
    steps: 40
    batch_size: 8
    lr: 2e-3
