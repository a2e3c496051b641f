# GRPO for Qwen3-30B-A3B on 4 nodes of 8 GPUs of 80 GB.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: Qwen/Qwen3-30B-A3B

data:
  max_response_length: 4096

# The two engines may route a token to different experts.
algorithm:
  rollout_correction: {rollout_is: token}

# A token is little work for this model, so under TP a GPU would wait for its host.
actor:
  ppo_mini_batch_size: 128
  megatron:
    expert_model_parallel_size: 8

rollout:
  tensor_model_parallel_size: 4

trainer:
  experiment_name: grpo_30b_a3b
  nnodes: 4
  n_gpus_per_node: 8
