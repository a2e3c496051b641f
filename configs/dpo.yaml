# DPO teaches a 135M model to prefer the terse answer to a sum.
defaults:
  - sft
  - _self_

flow: dpo

actor:
  optim:
    lr: 1e-5
