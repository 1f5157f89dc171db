"""Continual reinforcement learning: an agent in changing environments, on Stable-Baselines3."""
