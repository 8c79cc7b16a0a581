"""The `c10d-test` command."""
