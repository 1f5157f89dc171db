"""Heads: classifiers that are computed from features and labels, with no gradient descent."""
