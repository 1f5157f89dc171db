"""One file per method. The registry finds them; nothing else needs to know."""
