"""The code for pytest's own process, which gives each test its ranks and reports the verdict."""
