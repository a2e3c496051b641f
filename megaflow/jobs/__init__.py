"""Start a command on a cluster: in a Slurm allocation, or through Ray's jobs API."""
