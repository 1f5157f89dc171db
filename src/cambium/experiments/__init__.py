"""Benchmarks: from options to stages, and from stages to results."""
