# The quickstart's task, learned by PPO with a critic.
defaults:
  - quickstart
  - _self_

algorithm:
  adv_estimator: gae

critic:
  optim:
    lr: 1e-4

trainer:
  project_name: quickstart_ppo
