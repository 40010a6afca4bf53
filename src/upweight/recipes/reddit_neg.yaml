# A-LoL on downvoted Reddit comments, as published.
extends: reddit_pos
task: reddit_neg
