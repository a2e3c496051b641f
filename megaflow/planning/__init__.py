"""What can be said of a run, and of a machine, before anything starts."""
