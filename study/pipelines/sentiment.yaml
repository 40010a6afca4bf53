# Each method goes on from the same supervised model, with the same updates and rate.
extends: sentiment-small
stages:
  - {name: a_lol_seq, like: rl, method: a_lol_seq}
  - {name: more_sft, like: rl, method: nll}
  - {name: wbc, like: rl, method: wbc}
  - {name: r_lol, like: rl, method: r_lol}
