# PPO for an 8B model on a node of 8 GPUs of 80 GB.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: Qwen/Qwen3-8B

data:
  train_batch_size: 1024
  max_response_length: 4096

algorithm:
  adv_estimator: gae
  use_kl_in_reward: true

actor:
  ppo_mini_batch_size: 256
  megatron: {tensor_model_parallel_size: 4}

critic:
  megatron: {tensor_model_parallel_size: 4}

rollout:
  n: 1

trainer:
  experiment_name: ppo_8b
  nnodes: 1
  n_gpus_per_node: 8
