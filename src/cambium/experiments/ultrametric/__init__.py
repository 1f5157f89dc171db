"""The ultrametric benchmark: which timescales of a stream cause forgetting."""
