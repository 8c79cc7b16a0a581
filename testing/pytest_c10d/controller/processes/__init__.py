"""Which processes a test gets, and what each is told."""
