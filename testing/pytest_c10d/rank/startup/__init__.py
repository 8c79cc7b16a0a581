"""How a process becomes a rank, or a server that ranks are forked from."""
