# GRPO for Qwen3-32B with responses of 32,768 tokens, on 4 nodes of 8 GPUs of 80 GB.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: Qwen/Qwen3-32B

data:
  train_batch_size: 64
  max_prompt_length: 2048
  max_response_length: 32768

actor:
  ppo_mini_batch_size: 64
  megatron:
    tensor_model_parallel_size: 4
    context_parallel_size: 2

rollout:
  tensor_model_parallel_size: 4

trainer:
  experiment_name: grpo_32b_32k
  nnodes: 4
  n_gpus_per_node: 8
