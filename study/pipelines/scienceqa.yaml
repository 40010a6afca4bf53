# The baseline answers from the rationales of `sft`.
extends: ares-small
stages:
  - {name: sft_rationales, like: rationales, model: "${sft}"}
  - {name: sft_questions, like: questions, rationales: "${sft_rationales}"}
  - {name: sft_answers, like: answers, model: "${sft}", data: "${sft_questions}"}
