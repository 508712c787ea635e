"""An import path that configs and pickles may hold."""

from gradleak.tools.std import CustomStd, custom_std

__all__ = ["CustomStd", "custom_std"]
