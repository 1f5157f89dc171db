"""An agent in a sequence of changing environments. Stable-Baselines3 supplies PPO."""

from cambium.errors import needs_extra

with needs_extra("Reinforcement learning", "rl"):
    import gymnasium  # noqa: F401
    import stable_baselines3  # noqa: F401
