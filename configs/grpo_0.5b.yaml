# GRPO for a 0.5B model on one GPU of 80 GB. The other GPU recipes build on this one.
# Only grpo_8b_lora has run on a real GPU, with random weights. See docs/gpus.md.
defaults:
  - data: gsm8k
  - _self_

model:
  path: Qwen/Qwen2.5-0.5B-Instruct

algorithm:
  adv_estimator: grpo

actor:
  ppo_mini_batch_size: 64

rollout:
  n: 8
  gpu_memory_utilization: 0.7

trainer:
  experiment_name: grpo_0.5b
  device: cuda
  n_gpus_per_node: 1
  total_epochs: 10
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
