# A reward model learns to rank the terse answer to a sum above the wordy one.
defaults:
  - sft
  - _self_

flow: reward_model

algorithm:
  reward_model:
    center_rewards_coefficient: 0.01
