# A-LoL on CNN/DailyMail, for a CPU.
extends: xsum-small
task: cnn_dailymail
prompt_template: "{prompt}\n\nWrite highlights for this article."
max_completion_tokens: 48
