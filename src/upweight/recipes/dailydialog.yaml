# A-LoL on DailyDialog, with the published settings. The starting model is our choice.
extends: _two_stages
task: dailydialog
model: microsoft/DialoGPT-medium
