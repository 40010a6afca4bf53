# ARES on drawn shapes. `sft` gets few solutions; the judge and the teacher know all of them.
extends: ares-small
resplit: false
limit: null
eval_prompts: 200
metrics: []
stages:
  - {name: sft, train_prompts: 16, steps: 24, lr: 1e-3}
  - {name: drafts, max_prompts: null}
  - {name: corrected, steps: 64, lr: 5e-4}
  - {name: answers, steps: 192}
  - {name: sft_rationales, like: rationales, model: "${sft}"}
  - {name: sft_questions, like: questions, rationales: "${sft_rationales}"}
  - {name: sft_answers, like: answers, model: "${sft}", data: "${sft_questions}"}
  # As many updates as `ppo` and `corrected` make together.
  - {name: more_sft, like: sft, model: "${sft}", steps: 112, lr: 5e-4}
  - {name: all_solutions, like: more_sft, train_prompts: null}
  - name: whole_answers
    like: ppo
    model: ${sft}
    samples: 12  # The judge is called once an answer, where `ppo` calls it for three sentences.
    reward:
      - use: hf:cross-encoder/nli-MiniLM2-L6-H768:entailment
        template: "{gold}"
        pair_template: "{completion}"
