"""The clients that sample, and their workers: replicas, the routing of requests, and the weight sync."""
