# ARES with the base model (Byun et al., EMNLP 2024). --data is ScienceQA's own folder.
# The judge and the teacher answer through a folder: run `upweight judge` on each.
model: declare-lab/flan-alpaca-base
chat: false
image_features: vision_features/vit.pth
rounds: 1
seed: 42
eval_prompts: 5000
lora_rank: 0
quantize: none
imitate: all
stages:
  - name: problems
    command: prepare
    task: scienceqa_rationale
  - name: sft
    <<: &rationale_sft
      task: scienceqa_rationale
      method: nll
      val: none  # The last model is kept, as published.
      epochs: 20
      lr: 8e-5
      batch_size: 8
      weight_decay: 0.01
    data: ${problems}
  - name: ppo
    repeat: true
    task: scienceqa_rationale
    method: ppo
    model: ${corrected|sft}
    data: ${problems}
    val: none
    reward:
      - {use: "judge:folder:handoff/judge", sentences: true, rubric: ares, column: right_answer}
      - {use: text_sim, template: "{gold}", train: false}
    epochs: 1
    samples: 4
    top_k: 50
    batch_size: 16  # 64 answers
    rollout_size: 12736  # the whole training set
    rollout_epochs: 10
    lr: 2e-5
    schedule: constant
    weight_decay: 0.01
    max_grad_norm: 0
    clip: 0.2
    kl_weight: 1e-4
    gamma: 1
    gae_lambda: 0.95
    critic: separate
    value_weight: 2  # The published value loss is not halved.
    value_clip: off
    whiten_advantages: true
    normalize_rewards: false
  - name: drafts
    command: generate
    repeat: true
    model: ${ppo}
    data: ${problems}
    split: train
  - name: corrections
    command: correct
    repeat: true
    data: ${drafts}
    teacher: folder:handoff/teacher
    reference_column: right_answer
  - name: corrected
    <<: *rationale_sft
    repeat: true
    model: ${ppo}
    data: ${corrections}
    test: ${problems}/test.jsonl
  - name: rationales
    command: generate
    model: ${corrected}
    data: ${problems}
    split: [train, val, test]
  - name: questions
    command: prepare
    task: scienceqa
    format: QCMG-A
    rationales: ${rationales}
  - name: answers
    task: scienceqa
    method: nll
    model: ${corrected}
    data: ${questions}
    val: none
    lora_rank: 64
    lora_alpha: 128
    lora_dropout: 0.05
    lora_targets: all
    epochs: 20
    lr: 8e-5
    batch_size: 16
