# A-LoL on downvoted Reddit comments, for a CPU.
extends: reddit_pos-small
task: reddit_neg
