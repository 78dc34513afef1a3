"""The networkx graph of a block: its vertices are ONNX nodes, and its edges are tensors.

It lives as long as the model, so it is kept small, as networkx's "thin graphs" are. Read it through
`succ`, `pred` and `adjacency()`. networkx caches `edges` and `degree` in a reference cycle, which
would hold a closed session's weights until the next collection.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import networkx as nx


class Boundary(enum.StrEnum):
    """The two vertices that are not ONNX nodes."""

    INPUTS = "inputs"  # produces the block's inputs, and the tensors that it captures
    OUTPUTS = "outputs"


class Edge(Mapping[str, tuple[str, ...]]):
    """An edge's one attribute, the names of its `tensors`, in a quarter of a dict's memory."""

    __slots__ = ("tensors",)

    def update(self, attributes: Mapping[str, tuple[str, ...]]) -> None:
        if attributes:
            self.tensors = attributes["tensors"]

    def __getitem__(self, key: str) -> tuple[str, ...]:
        return {"tensors": self.tensors}[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__slots__)

    def __len__(self) -> int:
        return 1


class Dataflow(nx.DiGraph):  # type: ignore[type-arg]
    """`producers` indexes the vertices by the tensors that they give."""

    producers: Mapping[str, Any]
    _NO_ATTRIBUTES: ClassVar[dict[str, Any]] = {}

    edge_attr_dict_factory: ClassVar[Any] = Edge

    def node_attr_dict_factory(self) -> dict[str, Any]:
        return self._NO_ATTRIBUTES
