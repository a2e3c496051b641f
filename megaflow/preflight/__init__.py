"""All that is read and checked before Ray starts, for both `plan` and `train`."""
