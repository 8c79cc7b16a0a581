"""How a process becomes a rank, or the template that ranks are forked from."""
