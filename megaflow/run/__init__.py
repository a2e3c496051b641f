"""The loop of steps around a flow: launching, resuming, restarting, validating and saving."""
