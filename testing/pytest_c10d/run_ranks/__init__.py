"""The `run_ranks` fixture, with which an ordinary test runs a function or a script on ranks."""
