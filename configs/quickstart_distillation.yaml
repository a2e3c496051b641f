# On-policy distillation: with no reward, a 135M model learns a teacher's answers to sums.
# Make the teacher first: megaflow train quickstart trainer.default_local_dir=runs/teacher
defaults:
  - data: addition
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

distillation:
  enabled: true
  teacher_models:
    teacher_model:
      model_path: runs/teacher/final
  distillation_loss:
    loss_mode: reverse_kl_exact
    use_task_rewards: false

data:
  train_batch_size: 16

actor:
  optim:
    lr: 3e-5

rollout:
  deterministic: true

# It only measures the accuracy.
reward:
  scorer: last_number
  truncated_score: 0

trainer:
  project_name: quickstart_distillation
  experiment_name: ${now:%Y-%m-%d_%H-%M-%S}
  default_local_dir: runs/${trainer.project_name}/${trainer.experiment_name}
  total_training_steps: 8
