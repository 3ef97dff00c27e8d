"""Builds the components that a config describes, and runs them."""

from skyrl_agent.launch.evaluating import evaluate
from skyrl_agent.launch.frame import Result
from skyrl_agent.launch.imitating import sft
from skyrl_agent.launch.training import train

__all__ = ["Result", "evaluate", "sft", "train"]
