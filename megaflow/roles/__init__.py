"""The models as a flow calls them: the actor, critic, reference, teachers and rollout. Calls return futures."""
