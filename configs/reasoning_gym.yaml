# GRPO on a mix of two generated tasks, each with its own scorer. It needs the extra `reasoning-gym`.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train_files:
    - reasoning_gym:chain_sum?size=384&max_terms=2&max_digits=1
    - reasoning_gym:letter_counting?size=128&min_words=2&max_words=4
  val_files: reasoning_gym:chain_sum?size=16&max_terms=2&max_digits=1
  source_weights:
    reasoning_gym/chain_sum: 3
    reasoning_gym/letter_counting: 1
  curriculum: rest_solved
  train_batch_size: 4
  max_response_length: 48

algorithm:
  adv_estimator: grpo

actor:
  optim:
    lr: 3e-5

rollout:
  n: 8

trainer:
  project_name: reasoning_gym
  experiment_name: ${now:%Y-%m-%d_%H-%M-%S}
  default_local_dir: runs/${trainer.project_name}/${trainer.experiment_name}
  total_training_steps: 2
