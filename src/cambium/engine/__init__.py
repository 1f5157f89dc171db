"""Device and precision, encoding with its cache, and the one training loop."""
