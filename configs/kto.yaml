# KTO teaches a 135M model to prefer the terse answer to a sum, from answers labelled good or bad.
defaults:
  - sft
  - _self_

flow: kto

actor:
  optim:
    lr: 1e-5
