# What becomes of each of verl's keys that megaflow does not have under the same name. Keys are without the prefix
# `actor_rollout_ref.`, and patterns are a shell's. The sections are tried in order. `translate.py` has the few keys whose
# values need converting, and the modules beside it those of whole features.

# A key, or everything below it. A null under an old name sets nothing.
renamed:
  custom_reward_function: reward.custom_reward_function
  reward_model.enable: reward.reward_model.enable
  reward_model.model.path: reward.reward_model.model_path
  reward_model.megatron: reward.reward_model.megatron
  reward_model.forward_max_token_len_per_gpu: reward.reward_model.max_token_len_per_gpu
  reward_model.num_workers: reward.num_workers
  reward_model.reward_manager: reward.reward_manager.name
  reward_model.reward_loop_source: reward.reward_manager.source
  reward_model.reward_loop_module_path: reward.reward_manager.module.path
  reward_model.reward_loop_class_name: reward.reward_manager.name
  reward_model.reward_kwargs: reward.reward_kwargs
  reward_model.overlong_buffer: reward.reward_kwargs.overlong_buffer_cfg
  reward_model: reward.reward_model
  reward.reward_model.rollout.tensor_model_parallel_size: judge.tensor_model_parallel_size
  reward.reward_model.rollout.data_parallel_size: judge.data_parallel_size
  reward.reward_model.rollout.expert_parallel_size: judge.expert_parallel_size
  reward.reward_model.rollout.gpu_memory_utilization: judge.gpu_memory_utilization
  reward.reward_model.rollout.max_model_len: judge.max_model_len
  reward.reward_model.rollout.max_num_seqs: judge.max_num_seqs
  actor.policy_loss.tau_pos: actor.tau_pos
  actor.policy_loss.tau_neg: actor.tau_neg
  ray_kwargs.ray_init.runtime_env.env_vars: trainer.env_vars
  model.override_config.model_config: model.override_config
  actor.grad_clip: actor.optim.clip_grad
  critic.grad_clip: critic.optim.clip_grad
  actor.optim.lr_scheduler_type: actor.optim.lr_decay_style
  actor.optim.warmup_style: actor.optim.lr_decay_style
  critic.optim.lr_scheduler_type: critic.optim.lr_decay_style
  critic.optim.warmup_style: critic.optim.lr_decay_style
  actor.optim.use_precision_aware_optimizer: actor.optim.override_optimizer_config.use_precision_aware_optimizer
  actor.optim.exp_avg_dtype: actor.optim.override_optimizer_config.exp_avg_dtype
  actor.optim.exp_avg_sq_dtype: actor.optim.override_optimizer_config.exp_avg_sq_dtype
  critic.optim.use_precision_aware_optimizer: critic.optim.override_optimizer_config.use_precision_aware_optimizer
  critic.optim.exp_avg_dtype: critic.optim.override_optimizer_config.exp_avg_dtype
  critic.optim.exp_avg_sq_dtype: critic.optim.override_optimizer_config.exp_avg_sq_dtype
  actor.megatron.dtype: model.dtype
  actor.megatron.router_replay.mode: actor.router_replay.mode
  rollout.dtype: model.dtype
  rollout.full_determinism: rollout.deterministic
  rollout.update_weights_bucket_megabytes: rollout.checkpoint_engine.update_weights_bucket_megabytes
  rollout.max_num_batched_tokens: rollout.engine_kwargs.sglang.chunked_prefill_size
  rollout.enforce_eager: rollout.engine_kwargs.sglang.disable_cuda_graph
  data.seed: trainer.seed
  data.n_samples: rollout.n
  rollout.multi_turn.max_turns: rollout.multi_turn.max_assistant_turns
  trainer.max_ckpt_to_keep: trainer.max_actor_ckpt_to_keep
  # The SFT trainers.
  model.partial_pretrain: model.path
  optim.lr_scheduler: actor.optim.lr_decay_style
  optim.warmup_steps_ratio: actor.optim.lr_warmup_steps_ratio
  optim: actor.optim
  engine: actor.megatron
  checkpoint: actor.checkpoint
  data.micro_batch_size_per_gpu: actor.ppo_micro_batch_size_per_gpu
  data.max_token_len_per_gpu: actor.ppo_max_token_len_per_gpu
  data.use_dynamic_bsz: actor.use_dynamic_bsz
  data.multiturn.messages_key: data.messages_key

# Only the SFT trainers have these, so they choose `flow=sft`.
imply_sft: [model.partial_pretrain, optim.*, engine, engine.*, data.micro_batch_size_per_gpu, data.multiturn.*]

# Refused, unless the value is null, false, 0, empty, or one of those listed.
missing:
  a server or a manager of your own for agents (see rollout.agent.function):
    {rollout.agent.custom_async_server.path: [], rollout.agent.agent_loop_manager_class: []}
  verl's interactions (write the simulated user as rollout.agent.environment):
    {rollout.multi_turn.interaction_config_path: []}
  Sandbox Fusion (call it from a tool or a reward function of your own): {"*sandbox_fusion.url": []}
  quantization:
    {rollout.quantization: [], "*.qat.enable": [], "*.override_transformer_config.fp[48]*": []}
  multi-token prediction: {"*.mtp.enable*": [], "*.override_transformer_config.mtp_num_layers": []}
  routing replay for other roles or engines (see actor.router_replay.mode): {"*.router_replay.mode": [disabled]}
  routes in files: {"*.router_replay.record_file": [], "*.router_replay.replay_file": []}
  other optimizers than AdamW, or this option of it:
    "*.optim.optimizer": [adam, adamw]
    "*.optim.use_layer_wise_distributed_optimizer": []
    "*.optim.override_optimizer_config.*": [fp32]
  other schedules: {"*.optim.weight_decay_incr_style": [constant], "*.optim.num_cycles": [0.5]}
  a size of context parallelism that varies: {"*.megatron.dynamic_context_parallel": []}
  pipelines that count the embedding or the loss as a layer (write pipeline_model_parallel_layout out):
    "*.override_transformer_config.account_for_*": []
  auxiliary MoE losses and dropped tokens, which would make the result depend on the layout:
    "*.override_transformer_config.moe_*_loss_coeff": []
    "*.override_transformer_config.moe_expert_capacity_factor": []
    "*.override_transformer_config.moe_router_load_balancing_type": [none]
  dropout, or routers that are frozen: {model.override_config.*drop*: [], model.override_config.moe_config*: []}
  changes to a model's files (edit a copy of its folder):
    model.hf_config_path: []
    model.tokenizer_path: []
    "*.model.custom_chat_template": []
    "*model.external_lib": []
    "*.model.override_config.*": [eager, sdpa, flash_attention_2]
    "*.override_mcore_model_config.*": []
    data.tokenizer: []
  verl's data set and sampler classes (write the rows to a file, and see data.curriculum):
    {data.custom_cls.path: [], data.sampler.class_path: [], data.datagen.path: [], "*.custom_sampler.path": []}
  other names for the columns tools and enable_thinking:
    {"data.*tools_key": [tools], "data.*enable_thinking_key": [enable_thinking], data.enable_thinking_default: [none]}
  pipelines or disaggregation inside an engine (replicas fill the pool):
    {rollout.pipeline_model_parallel_size: [1], rollout.disaggregation.enabled: []}
  a reward model's pool by this key (see placement.pools): {reward.reward_model.enable_resource_pool: []}
  trainers that sample while they wait (a shared pool comes closest): {trainer.v1.*.hybrid_rollout.enable_switch: []}
  other ways of sampling: {rollout.ignore_eos: [], rollout.over_sample_rate: [], rollout.repetition_penalty: [1]}
  this variant of the algorithm: {algorithm.use_pf_ppo: [], actor.tis_imp_ratio_cap: [-1]}
  this spelling (it is distillation.enabled): {distillation.enable: []}
  this spelling (it is model.lora.rank): {"*model.lora.r": [], "*model.lora_r": [], "*model.lora.lora_rank": []}
  verl's dumps of rollouts (save them with trainer.rollout_data_dir, and train on them with trainer.rollouts_from):
    {skip.*.enable: [], rollout.skip_rollout: [], rollout.skip.enable: []}
  remote checkpoint stores and callbacks: {trainer.default_hdfs_dir: [], trainer.checkpoint_callback_class: []}
  this spelling (it is trainer.env_vars): {"ray_kwargs.*.env_vars.*": []}

no_meaning:
  they name verl's own classes and machinery:
    - "*_target_"
    - "*.rollout_n"
    - "*.optim.total_training_steps"
    - "*.megatron.forward_only"
    - "*.model.tokenizer_path"
    - "*.model.hf_config_path"
    - "*.model.input_tokenizer"
    - "*.model.trust_remote_code"
    - "*.use_shm"
    - hybrid_engine
    - hydra.*
    - "*.load_weight"
    - reward.reward_manager.module.name
    - transfer_queue.*
    - trainer.use_v1
    - trainer.v1.*
    - async_training.*
    - trainer.use_legacy_worker_impl
    - trainer.del_local_ckpt_after_load
    - trainer.esi_redundant_time
    - algorithm.filter_groups.max_inflight_gen_batches
    - reward.reward_model.launch_reward_fn_async
    - reward.reward_model.use_reward_loop
  the trainer is Megatron, which is laid out by actor.megatron and offloads by itself on a shared GPU:
    - "*fsdp*"
    - "*.veomni.*"
    - actor.megatron.wrap_policy.*
    - actor.megatron.turbo_config.*
    - actor.megatron.offload_policy
    - actor.megatron.reshard_after_forward
    - actor.megatron.forward_prefetch
    - actor.megatron.model_dtype
    - actor.megatron.use_orig_params
    - actor.megatron.use_no_sync_*
    - "*.torchtitan.*"
    - "*.optim.optimizer_impl"
    - "*.optim.zero_indexed_step"
    - "*model.enable_activation_offload"
  the engine is SGLang, which megaflow sets up itself (rollout.engine_kwargs.sglang reaches its arguments):
    - rollout.engine_kwargs.vllm*
    - rollout.engine_kwargs.trtllm*
    - rollout.mode
    - rollout.load_format
    - rollout.layered_summon
    - rollout.multi_stage_wake_up
    - rollout.cudagraph_capture_sizes
    - rollout.disable_log_stats
    - rollout.scheduling_policy
    - rollout.skip_tokenizer_init
    - rollout.logprobs_mode
    - rollout.router_config_path
    - rollout.checkpoint_engine.engine_kwargs*
    - rollout.checkpoint_engine.custom_backend_module
  a reward model is laid out by reward.reward_model.megatron, a judge by the keys under judge, and both by placement:
    [reward.reward_model.rollout*, reward.reward_model.n_gpus_per_node, reward.reward_model.nnodes]
  a teacher is a Megatron group that fills its pool, laid out by its own keys under megatron:
    - distillation.teacher_models.*.inference*
    - distillation.teacher_models.*.num_replicas
    - distillation.distillation_loss.*chunk*
    - distillation.distillation_loss.global_batch_info*
    - distillation.distillation_loss.loss_settings*
  lengths follow from data.max_prompt_length and data.max_response_length:
    [reward.reward_model.max_length]
  batches are always unpadded, balanced, and packed to the *_max_token_len_per_gpu limits:
    - "*use_remove_padding"
    - "*.pad_*"
    - "*log_prob_use_dynamic_bsz"
    - "reward.reward_model.use_dynamic_bsz"
    - "*micro_batch_size"
    - "*log_prob_micro_batch_size_per_gpu"
    - "*forward_micro_batch_size_per_gpu"
    - reward.reward_model.micro_batch_size_per_gpu
    - critic.forward_max_token_len_per_gpu
    - actor.use_prefix_grouper
    - trainer.balance_batch
    - data.balance_dp_token
    - data.val_batch_size
  megaflow has its own attention, RoPE and chunked head, and chooses the other kernels:
    - model.override_config.*attn_implementation
    - model.override_config.use_cache
    - "*use_torch_compile"
    - "*use_fused_kernels"
    - "*use_liger"
    - "*.fused_kernel_options.*"
    - "*.tiled_mlp.*"
    - "*.entropy_from_logits_*"
    - "*.entropy_checkpointing"
    - "*.override_transformer_config.attention_backend"
    - "*.override_transformer_config.use_flash_attn"
    - "*.override_transformer_config.apply_rope_fusion"
    - "*.override_transformer_config.masked_softmax_fusion"
    - "*.override_transformer_config.deallocate_pipeline_outputs"
    - "*.override_ddp_config*"
    - "*.megatron.expert_tensor_parallel_size"
  adapters are kept for each Hugging Face module, in the model's type, and are synced merged:
    ["*model.lora.merge", "*model.lora.dtype", "*model.lora.a2a_*", "*model.lora.freeze_*", "*model.lora.dropout_*"]
  the entropy and the sampler's log-probs are always computed, and the squares when the estimator needs them:
    [actor.calculate_entropy, actor.calculate_sum_pi_squared, rollout.calculate_log_probs]
  weights are read from model.path, which may be a checkpoint (see megaflow convert):
    ["*.megatron.*mbridge", "*.megatron.use_dist_checkpointing", "*.megatron.dist_checkpointing_*"]
  a checkpoint always holds the whole run, loads at any layout, and is kept or pruned whole:
    ["*.checkpoint.*", "*_fully_reshardable*", "*.use_checkpoint_opt_param_scheduler", trainer.max_critic_ckpt_to_keep]
  trainer.seed seeds everything: ["*.megatron.seed", rollout.seed, "*.data_loader_seed"]
  a critic exists exactly when algorithm.adv_estimator is gae: [critic.enable]
  the reference has no optimizer, and follows the actor:
    - ref.megatron.optimizer_offload
    - ref.megatron.grad_offload
    - ref.megatron.use_distributed_optimizer
    - ref.megatron.override_transformer_config
    - "*.megatron.dtype"
  rows are read whole, as text, before the run starts:
    - data.return_*
    - data.*num_workers
    - data.filter_overlong_prompts_workers
    - data.validation_shuffle
    - data.image_*
    - data.video_key
    - data.audio_key
    - data.mm_processor_kwargs*
    - data.trust_remote_code
    - data.multiturn.enable
    - data.ignore_input_ids_mismatch
    - actor.freeze_vision_tower
  validation samples are always saved, and megaflow report shows them: [trainer.log_val_generations]
  the profiler is torch's, and writes one file for each whole step and rank into global_profiler.save_path:
    - "*profiler*"
    - trainer.profile_*
    - trainer.npu_profile.*
  megaflow has no service for tracing requests (trainer.rollout_data_dir keeps every response):
    - rollout.trace.*
    - rollout.prometheus.*
    - rollout.moe_load_balance_metrics_interval
  Ray is started by megaflow or found by RAY_ADDRESS, and trainer.call_timeout_s limits each call:
    [ray_kwargs.*, ray_init.*, "*nccl_timeout", trainer.ray_wait_register_center_timeout]
  they belong to features that are off, or ask for what is so anyway:
    - "*model.lora*"
    - "*model.target_parameters"
    - "*model.target_modules"
    - "*model.exclude_modules"
    - "*.model.override_config"
    - "*.override_mcore_model_config"
    - "*.qat*"
    - "*.mtp*"
    - "*.router_replay.*"
    - "*.max_seqlen_per_dp_cp_rank"
    - "*.optim.muon_*"
    - "*.optim.*_dtype"
    - "*.optim.lr_wsd_*"
    - "*.optim.override_optimizer_config"
    - actor.policy_loss.*_cov_*
    - actor.policy_loss.ppo_kl_coef
    - actor.policy_loss.dro_beta
    - algorithm.pf_ppo.*
    - rollout.multi_turn.use_inference_chat_template
    - rollout.multi_turn.*tokenization_sanity_check*
    - rollout.multi_turn.num_repeat_rollouts
    - rollout.multi_turn.completion_callback
    - rollout.multi_turn.enable_continuous_token
    - rollout.agent.custom_async_server*
    - rollout.disaggregation.*
    - rollout.quantization_config_file
    - data.*tool*_path
    - data.custom_cls.*
    - data.sampler.*
    - data.datagen.*
    - "*sandbox_fusion.*"
    - distillation.*
    - skip.*
