# PPO for a 70B model on 16 nodes of 8 GPUs of 80 GB.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: meta-llama/Llama-3.3-70B-Instruct

data:
  train_batch_size: 1024
  max_response_length: 2048

algorithm:
  adv_estimator: gae
  use_kl_in_reward: true

actor:
  ppo_mini_batch_size: 512
  megatron: {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 4}

critic:
  megatron: {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 4}

rollout:
  n: 1
  tensor_model_parallel_size: 8

trainer:
  experiment_name: ppo_70b
  nnodes: 16
  n_gpus_per_node: 8
