"""From files to rows to token ids, and the order and grouping in which rows are used."""
