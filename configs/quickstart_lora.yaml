# The quickstart with LoRA. It leaves adapter/ beside final/.
defaults:
  - quickstart
  - _self_

model:
  lora:
    rank: 16

actor:
  optim:
    lr: 3e-4  # adapters need about ten times the rate of full training
