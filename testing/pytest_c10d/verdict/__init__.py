"""The life of a test as a state machine, from the ranks' reports to its verdict. It does no I/O."""
