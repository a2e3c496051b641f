"""The driver programs, and the machinery that they share."""
