# Supervised fine-tuning teaches a 135M model two styles of answering sums.
defaults:
  - data: styles
  - _self_

flow: sft

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

actor:
  optim:
    lr: 1e-4

trainer:
  project_name: ${flow}
  experiment_name: ${now:%Y-%m-%d_%H-%M-%S}
  default_local_dir: runs/${trainer.project_name}/${trainer.experiment_name}
  total_epochs: 1
