"""Other harnesses' tests on this runner, one harness to a file."""
