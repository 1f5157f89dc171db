"""The baselines that need no timm. They run as those of `plain.py` do."""

import sys

import numpy as np
import torch
from timing import seconds_of


def rewrite():
    torch.save(torch.load("plain.pt"), "plain.pt")


def plots(count, curves):
    """Figures with a legend, each as PNG, SVG and PDF."""
    from matplotlib import pyplot

    for _ in range(int(count)):
        pyplot.figure(layout="constrained")
        pyplot.plot(np.random.rand(10, int(curves)), label=list(map(str, range(int(curves)))))
        pyplot.legend()
        for suffix in ("png", "svg", "pdf"):
            pyplot.savefig(f"plain.{suffix}", dpi=250)


def ppo(steps):
    """Stable-Baselines3 with its own defaults, and a test."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    agent = PPO("MlpPolicy", "CartPole-v1", device="cpu").learn(int(steps))
    evaluate_policy(agent, agent.get_env(), 10)
    agent.save("plain.zip")


if __name__ == "__main__":
    print(seconds_of(globals()[sys.argv[1]], *sys.argv[2:]))
