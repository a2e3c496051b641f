# GRPO teaches a 135M model to answer sums briefly and rightly.
defaults:
  - data: addition
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

algorithm:
  adv_estimator: grpo

actor:
  optim:
    lr: 3e-5

rollout:
  n: 8
  deterministic: true

# 1 when the answer ends by itself and its last number is right.
reward:
  scorer: last_number
  truncated_score: 0

trainer:
  project_name: quickstart
  experiment_name: ${now:%Y-%m-%d_%H-%M-%S}
  default_local_dir: runs/${trainer.project_name}/${trainer.experiment_name}
  total_training_steps: 8
