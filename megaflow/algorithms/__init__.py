"""Pure tensor maths: advantages, losses, KL estimators and schedules."""
