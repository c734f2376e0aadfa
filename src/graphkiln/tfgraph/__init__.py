"""Stage 2: the flat, frozen TensorFlow graph between a model's inputs and its outputs."""

from graphkiln.tfgraph.extract import extract
from graphkiln.tfgraph.graph import Endpoint, InferenceGraph, Node, Ref

__all__ = ["Endpoint", "InferenceGraph", "Node", "Ref", "extract"]
