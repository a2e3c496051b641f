"""The weight map. Loading, export and resharding are all intersections of its slices."""
