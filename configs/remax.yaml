# The quickstart's task, learned by ReMax: each response is compared with the greedy one.
defaults:
  - quickstart
  - _self_

algorithm:
  adv_estimator: remax

trainer:
  project_name: remax
