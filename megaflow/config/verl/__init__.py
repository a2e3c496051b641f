"""verl's spellings: what each of its keys becomes here."""
