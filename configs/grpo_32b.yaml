# GRPO for a 32B model on 4 nodes of 8 GPUs of 80 GB.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: Qwen/Qwen3-32B

data:
  max_response_length: 4096

actor:
  megatron: {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 2}

rollout:
  tensor_model_parallel_size: 4

trainer:
  experiment_name: grpo_32b
  nnodes: 4
  n_gpus_per_node: 8
