# GRPO for DeepSeek-V3 on 64 nodes of 8 GPUs of 80 GB. Both engines hold its weights in bf16.
defaults:
  - grpo_0.5b
  - _self_

model:
  path: deepseek-ai/DeepSeek-V3

data:
  train_batch_size: 1024
  max_response_length: 4096

actor:
  ppo_mini_batch_size: 512
  ppo_max_token_len_per_gpu: 8192
  router_replay: {mode: R3}
  megatron:
    pipeline_model_parallel_size: 8
    expert_model_parallel_size: 64
    override_transformer_config:
      num_layers_in_first_pipeline_stage: 7
      num_layers_in_last_pipeline_stage: 6

# TP does not divide a latent cache, so the ranks of a replica form groups that each have their own requests.
rollout:
  tensor_model_parallel_size: 4
  data_parallel_size: 16
  expert_parallel_size: 64
  gpu_memory_utilization: 0.6

trainer:
  experiment_name: grpo_671b
  nnodes: 64
  n_gpus_per_node: 8
