"""What a flow calls: the actor, critic, reference, rollout and reward. Calls to models return futures."""
