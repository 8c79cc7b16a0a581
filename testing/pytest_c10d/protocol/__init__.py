"""Pure: the messages and records that cross between processes."""
