flow: rl
data:
  train_files: train.jsonl
  val_files: null
  prompt_key: prompt
  reward_fn_key: data_source
  train_batch_size: 4
  max_prompt_length: 512
  max_response_length: 12
  filter_overlong_prompts: false
  shuffle: true
model:
  path: model
  dtype: float32
  share_prompts: true
actor:
  optim:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-05
    weight_decay: 0.01
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_warmup_init: 0.0
    lr_decay_style: constant
    lr_decay_steps: null
    min_lr: 0.0
  megatron:
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    virtual_pipeline_model_parallel_size: null
    expert_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: true
    param_offload: false
    override_transformer_config:
      recompute_granularity: null
      recompute_method: null
      recompute_num_layers: null
      num_layers_in_first_pipeline_stage: null
      num_layers_in_last_pipeline_stage: null
    use_distributed_optimizer: true
    grad_offload: false
    optimizer_offload: false
  ppo_mini_batch_size: 4
  ppo_epochs: 1
  ppo_max_token_len_per_gpu: 64
  ppo_micro_batch_size_per_gpu: null
  loss_agg_mode: token-mean
  loss_scale_factor: 12
  clip_ratio: 0.2
  clip_ratio_low: 0.2
  clip_ratio_high: 0.2
  clip_ratio_c: 3.0
  entropy_coeff: 0.0
  use_kl_loss: false
  kl_loss_coef: 0.001
  kl_loss_type: low_var_kl
critic:
  optim:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-05
    weight_decay: 0.01
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_warmup_init: 0.0
    lr_decay_style: constant
    lr_decay_steps: null
    min_lr: 0.0
  megatron:
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    virtual_pipeline_model_parallel_size: null
    expert_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: true
    param_offload: false
    override_transformer_config:
      recompute_granularity: null
      recompute_method: null
      recompute_num_layers: null
      num_layers_in_first_pipeline_stage: null
      num_layers_in_last_pipeline_stage: null
    use_distributed_optimizer: true
    grad_offload: false
    optimizer_offload: false
  ppo_mini_batch_size: 4
  ppo_epochs: 1
  ppo_max_token_len_per_gpu: 64
  ppo_micro_batch_size_per_gpu: null
  loss_agg_mode: token-mean
  loss_scale_factor: 12
  model:
    path: model
  cliprange_value: 0.5
ref:
  megatron:
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    virtual_pipeline_model_parallel_size: null
    expert_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: true
    param_offload: false
    override_transformer_config:
      recompute_granularity: null
      recompute_method: null
      recompute_num_layers: null
      num_layers_in_first_pipeline_stage: null
      num_layers_in_last_pipeline_stage: null
  log_prob_max_token_len_per_gpu: 64
rollout:
  n: 4
  temperature: 1.0
  top_p: 1.0
  top_k: -1
  deterministic: true
  tensor_model_parallel_size: 1
  expert_parallel_size: 1
  gpu_memory_utilization: 0.5
  max_num_seqs: 1024
  free_cache_engine: false
  log_prob_max_token_len_per_gpu: 64
  val_kwargs:
    n: 1
    temperature: 0.0
    top_p: 1.0
    top_k: -1
  checkpoint_engine:
    backend: auto
    update_weights_bucket_megabytes: 0.05
  engine_kwargs:
    sglang: {}
algorithm:
  adv_estimator: gae
  norm_adv_by_std_in_grpo: true
  gamma: 1.0
  lam: 1.0
  use_kl_in_reward: true
  kl_penalty: kl
  kl_ctrl:
    type: adaptive
    kl_coef: 0.1
    target_kl: 0.1
    horizon: 100
reward:
  scorer: null
  custom_reward_function:
    path: reward.py
    name: compute_score
    reward_kwargs: {}
  truncated_score: null
placement:
  pools: {}
  roles: {}
trainer:
  project_name: megaflow
  experiment_name: run
  default_local_dir: run
  device: cpu
  nnodes: 1
  n_gpus_per_node: null
  seed: 0
  total_epochs: 30
  total_training_steps: 2
  critic_warmup: 0
  val_before_train: true
  test_freq: -1
  save_freq: 1
  stop_after_step: null
  resume_mode: auto
  resume_from_path: null
  max_actor_ckpt_to_keep: null
  best_metric: null
  best_mode: max
  max_logprob_gap: 0.001
