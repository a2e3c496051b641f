"""Run a reward in a pool of Ray workers, with time limits and a budget of failures."""
