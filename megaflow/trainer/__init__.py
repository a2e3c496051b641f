"""The client that trains, and its workers. Each worker is one rank of the training engine."""
