"""An import path that configs and pickles may hold."""

from gradleak.tools.check import check_function

__all__ = ["check_function"]
