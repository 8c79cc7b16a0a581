"""The messages and records that cross between processes. They need neither pytest nor torch."""
