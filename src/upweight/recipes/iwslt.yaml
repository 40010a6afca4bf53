# A-LoL on IWSLT 2017, English to German, as published.
extends: _one_stage
task: iwslt
model: rajkumarrrk/t5-fine-tuned-on-iwslt2017en_de
chat: false
tokenizer: google-t5/t5-base
