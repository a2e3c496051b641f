# From the checkout: megaflow train examples/extending/distil.yaml custom.teacher=FOLDER
# The teacher is any model with the student's tokenizer, such as the quickstart's final/.
defaults:
  - quickstart
  - _self_

flow: examples/extending/distil.py:distil

algorithm:
  adv_estimator: examples/extending/distil.py:teachers_surprise
  metrics: [examples/extending/distil.py:distance]

actor:
  policy_loss:
    loss_mode: examples/extending/distil.py:unclipped

custom:
  repetition_tax: 0.1

trainer:
  project_name: distil
