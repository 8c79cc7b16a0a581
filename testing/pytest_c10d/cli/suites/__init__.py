"""The test modules that the commands collect. --c10d-backend supplies their backend."""
