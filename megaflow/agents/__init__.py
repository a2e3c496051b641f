"""Episodes of several turns: their record, the ways in which users write agents, and the worker that runs them."""
