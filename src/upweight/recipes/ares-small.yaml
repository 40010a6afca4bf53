# ARES for a CPU. --data is ScienceQA's own folder. The judge asks whether the true solution entails
# a sentence, and the teacher sees that solution.
extends: ares
model: google/flan-t5-small
image_features: facebook/dinov2-small
resplit: true
limit: 256
literal_newlines: false
max_prompt_tokens: 192
eval_prompts: 64
stages:
  - name: sft
    reward: &rewards
      - use: hf:cross-encoder/nli-MiniLM2-L6-H768:entailment
        name: entailed
        template: "{gold}"
        pair_template: "{completion}"
        sentences: true
        neutral: 0.7  # At 0.5 it pays to add scraps of the solution.
      - {use: text_sim, template: "{gold}", train: false}
    max_completion_tokens: 48
    steps: 64
    lr: 5e-4
  - name: ppo
    reward: *rewards
    max_completion_tokens: 48
    lora_rank: 8
    steps: 48
    samples: 4
    batch_size: 8
    rollout_size: 8
    rollout_epochs: 1
    lr: 5e-4
    kl_weight: 0.06
    gae_lambda: 0.7  # The critic has little time to learn, so credit stays near its sentence.
    truncation_penalty: 1
    critic: shared
    value_weight: 0.1
    max_grad_norm: 1
  - name: drafts
    max_prompts: 128
  - name: corrections
    teacher: hf:google/flan-t5-base
    reference_column: null
  - name: corrected
    reward: *rewards
    max_completion_tokens: 48
    steps: 16
    lr: 1e-4
  - name: answers
    max_prompt_tokens: 224
    max_completion_tokens: 10
    eval_prompts: 256
    lora_rank: 8
    lora_alpha: 16
    steps: 60
    batch_size: 8
    lr: 2e-3
