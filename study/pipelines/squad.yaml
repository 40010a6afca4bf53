# Each model answers all test questions, greedily and at the published temperature.
extends: squad-small
stages:
  - {name: sft, test: none}
  - {name: ppo, test: none}
  - {name: more_sft, like: sft, model: "${sft}", steps: 24}
  - {name: sft_greedy, command: evaluate, task: squad, model: "${sft}", reference: none, eval_prompts: 500}
  - {name: ppo_greedy, like: sft_greedy, model: "${ppo}"}
  - {name: more_sft_greedy, like: sft_greedy, model: "${more_sft}"}
  - {name: sft_sampled, like: sft_greedy, temperature: 0.7, samples: 4}
  - {name: ppo_sampled, like: sft_sampled, model: "${ppo}"}
  - {name: more_sft_sampled, like: sft_sampled, model: "${more_sft}"}
