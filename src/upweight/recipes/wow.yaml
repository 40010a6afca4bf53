# A-LoL on Wizard of Wikipedia, as published.
extends: _two_stages
task: wow
model: microsoft/DialoGPT-medium
