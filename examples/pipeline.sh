#!/usr/bin/env bash
# SFT, a reward model, PPO against that model, then convert, generate and eval, on SmolLM2-135M and a CPU.
# Usage, from the checkout: examples/pipeline.sh [FOLDER]
set -euo pipefail
# shellcheck source=launch/environment.sh
source launch/environment.sh
out=${1:-runs/pipeline}

# The model learns to answer sums in two styles, and a reward model learns to prefer the terse one.
megaflow train sft "trainer.default_local_dir=$out/sft"
megaflow train reward_model "model.path=$out/sft/final" "trainer.default_local_dir=$out/reward_model"

# The reward model is the only reward. The critic starts from it too, and a KL penalty guards the arithmetic.
megaflow train quickstart_ppo "model.path=$out/sft/final" "trainer.default_local_dir=$out/ppo" \
  reward.scorer=null reward.truncated_score=null \
  reward.reward_model.enable=true "reward.reward_model.model_path=$out/reward_model/final" \
  "critic.model.path=$out/reward_model/final" critic.optim.lr=1e-5 \
  algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.05 actor.optim.lr=1e-5 \
  trainer.total_training_steps=4 trainer.save_freq=4

megaflow convert "$out/ppo/global_step_4" "$out/model" --overwrite
megaflow generate "model.path=$out/model" data.path=configs/data/addition/test.jsonl \
  "data.output_path=$out/responses.jsonl" data.max_response_length=16 rollout.n=4 --overwrite
megaflow eval "data.path=$out/responses.jsonl" reward.scorer=last_number
