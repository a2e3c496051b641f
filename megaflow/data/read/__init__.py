"""Find data files, and read their rows, columns and messages in each format."""
