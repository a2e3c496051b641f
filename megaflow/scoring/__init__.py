"""From responses and episodes to their final scores."""
