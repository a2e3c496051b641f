"""What verl's agent loops import, and how they are run. `rewards.peers.modules` gives it verl's names."""
