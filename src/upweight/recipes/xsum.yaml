# A-LoL on XSum, with the published settings. The starting model is our choice.
extends: _two_stages
task: xsum
model: google-t5/t5-base
chat: false
