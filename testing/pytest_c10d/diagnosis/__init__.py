"""Pure: finds deadlocks, mismatches and unmatched calls in traces. See docs/diagnosis.md."""
