"""The checkpoints in a run folder, and the manifests that publish them."""
