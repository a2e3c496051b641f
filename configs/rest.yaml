# The quickstart's task, learned by fine-tuning on the model's own right answers.
defaults:
  - quickstart
  - _self_

flow: rest

algorithm:
  rest:
    thresholds: [0.5, 1.0]

trainer:
  project_name: rest
