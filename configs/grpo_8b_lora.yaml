# GRPO with LoRA for an 8B model on one GPU of 80 GB. `launch/gpu.sh step-8b-lora` times its step.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: Qwen/Qwen3-8B
  lora:
    rank: 32

data:
  train_batch_size: 64

actor:
  ppo_mini_batch_size: 32
  optim:
    lr: 1e-5

trainer:
  experiment_name: grpo_8b_lora
