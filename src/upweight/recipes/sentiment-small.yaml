# A-LoL on reviews of both kinds, for a CPU.
extends: imdb-small
task: sentiment
