# GRPO teaches a 135M model to look a code up with a tool, and then to report it.
defaults:
  - data: codes
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

algorithm:
  adv_estimator: grpo

actor:
  optim:
    lr: 2e-5

rollout:
  n: 8
  deterministic: true
  agent:
    function: ${recipes:}/lookup_agent.py:solve
  val_kwargs:
    n: 2
    temperature: 1

reward:
  truncated_score: 0

trainer:
  project_name: quickstart_agent
  experiment_name: ${now:%Y-%m-%d_%H-%M-%S}
  default_local_dir: runs/${trainer.project_name}/${trainer.experiment_name}
  total_training_steps: 10
