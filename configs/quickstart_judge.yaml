# The quickstart, rewarded through a judge: a second SmolLM2 reads the result out of each response.
defaults:
  - quickstart
  - _self_

judge:
  model_path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 512
  max_num_seqs: 32

reward:
  scorer: null
  custom_reward_function:
    path: ${recipes:}/judge_reward.py
  max_error_share: 0.5  # so small a judge often says something else than a number
