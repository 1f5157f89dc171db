"""Encoders, which turn inputs into features; the cache of features; the checking of images."""
