"""What reward files that were written for verl or slime import and expect."""
