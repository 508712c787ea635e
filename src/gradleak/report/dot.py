"""An autograd graph as a Graphviz drawing."""

from __future__ import annotations

from typing import NamedTuple

import graphviz


class Drawing(NamedTuple):
    labels: list[str]
    edges: list[tuple[int, int]]
    """From an input's node to the node that used it."""
    left_out: int


def to_dot(drawing: Drawing) -> str:
    return str(_digraph(drawing).source)


def to_svg(drawing: Drawing) -> str | None:
    """None where Graphviz's `dot` is not installed, so that a notebook falls back to text."""
    try:
        return str(_digraph(drawing).pipe(format="svg", encoding="utf-8"))
    except graphviz.ExecutableNotFound:
        return None


def _digraph(drawing: Drawing) -> graphviz.Digraph:
    graph = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded", "fontname": "Helvetica", "fontsize": "11"})
    for index, label in enumerate(drawing.labels):
        graph.node(f"n{index}", graphviz.nohtml(r"\n".join(map(graphviz.escape, label.split("\n")))))
    graph.edges((f"n{source}", f"n{target}") for source, target in drawing.edges)
    if drawing.left_out:
        graph.node("more", f"and {drawing.left_out:,} more nodes", shape="plaintext")
    return graph
