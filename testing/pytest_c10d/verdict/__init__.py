"""Takes a test from its ranks' reports to its verdict, in a state machine that does no I/O."""
