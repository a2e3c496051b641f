# GRPO for Qwen3.5-35B-A3B on 4 nodes of 8 GPUs of 80 GB. It wants megaflow's extra `fla`.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: Qwen/Qwen3.5-35B-A3B

data:
  max_response_length: 4096

actor:
  ppo_mini_batch_size: 128
  router_replay: {mode: R3}
  megatron:
    expert_model_parallel_size: 16

# The model has 2 KV heads, so a greater TP would only repeat the cache.
rollout:
  tensor_model_parallel_size: 2
  data_parallel_size: 2
  expert_parallel_size: 4

trainer:
  experiment_name: grpo_35b_a3b
  nnodes: 4
  n_gpus_per_node: 8
