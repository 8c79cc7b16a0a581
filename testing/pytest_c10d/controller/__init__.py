"""pytest's own process: it gives each ranked test its ranks, and reports the verdict."""
