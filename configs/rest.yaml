# The quickstart's task, learned by fine-tuning on the model's own right answers.
defaults:
  - data: addition
  - _self_

flow: rest

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

algorithm:
  rest:
    thresholds: [0.5, 1.0]

actor:
  optim:
    lr: 3e-5

rollout:
  n: 8
  deterministic: true

reward:
  scorer: last_number
  truncated_score: 0

trainer:
  project_name: rest
  experiment_name: ${now:%Y-%m-%d_%H-%M-%S}
  default_local_dir: runs/${trainer.project_name}/${trainer.experiment_name}
  total_training_steps: 8
