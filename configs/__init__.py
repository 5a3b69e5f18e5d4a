"""What was asked for. Nothing here imports torch."""

from samestep.configs.errors import STOP_SIGNALS, Ending, Failure, Refusal, Restart, Stopped, did_you_mean
from samestep.configs.schema import Config, Split

__all__ = ["STOP_SIGNALS", "Config", "Ending", "Failure", "Refusal", "Restart", "Split", "Stopped", "did_you_mean"]
