"""Takes one launch of ranks, or of a script, from its start to its verdict."""
