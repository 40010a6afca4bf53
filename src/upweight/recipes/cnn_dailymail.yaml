# A-LoL on CNN/DailyMail, with the published settings. The starting model is our choice.
extends: xsum
task: cnn_dailymail
