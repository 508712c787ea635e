"""An import path that configs and pickles may hold."""

from gradleak.tools.inspection import GraphSummary, inspect_graph

__all__ = ["GraphSummary", "inspect_graph"]
