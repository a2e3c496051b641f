# The quickstart's task, learned by PPO under a constraint: at most one answer in five may have words in it.
defaults:
  - quickstart_ppo
  - _self_

flow: safe_rlhf

cost:
  custom_reward_function:
    path: ${recipes:}/costs.py
    name: has_words

algorithm:
  safe_rlhf:
    cost_limit: 0.2

trainer:
  project_name: safe_rlhf
