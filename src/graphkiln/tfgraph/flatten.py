"""A GraphDef as one flat set of nodes, with its function calls inlined as they are reached."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import resources
from typing import Any

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.tfgraph import tensorrt
from graphkiln.tfgraph.attributes import FunctionRef, check_kinds, decode_attrs
from graphkiln.tfgraph.functional import FUNCTIONAL_OPS, spelled_out
from graphkiln.tfgraph.graph import Node, Ref, ancestry

MAX_CALL_DEPTH = 100
MAX_NODES = 1_000_000

_CALL_OPS = ("BatchFunction", "PartitionedCall", "StatefulPartitionedCall", "TPUPartitionedCall")
_LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS = 21

# Inside a function, a node's outputs go by name. For each op that has several: their names in order, each
# with the attribute that gives its length where it is a list. `tools/list_op_outputs.py` writes the file.
_OUTPUT_NAMES: dict[str, list[str]] = json.loads(resources.files(__package__).joinpath("op_outputs.json").read_bytes())


class FlatGraph:
    """Nodes by name. Each is decoded on first use, so what inference does not need cannot fail it."""

    def __init__(self, graph_def: Any) -> None:
        self.definitions = {definition.name: definition for definition in graph_def.node}
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        self.unwrapped: dict[str, str] = {}
        """The op of each node of a TPU's or of TF-TRT's that has been replaced so far."""
        self._version = graph_def.versions.producer
        self._nodes: dict[str, Node] = {}
        self._depths: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._results: dict[str, list[Ref]] = {}

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            self._nodes[name] = self.as_written(name)
        if stand_in := _without_accelerator(self._nodes[name]):
            self.unwrapped[name], self._nodes[name] = self._nodes[name].op, stand_in
        if (node := self._nodes[name]).op in FUNCTIONAL_OPS:
            nodes, self._results[name] = spelled_out(node, self._unused)
            for each in nodes:
                self._nodes[each.name], self._depths[each.name] = each, self._depths.get(name, 0)
        if function := self._callee(self._nodes[name]):
            self._inline(self._nodes[name], function)
        return self._nodes[name]

    def as_written(self, name: str) -> Node:
        """A node of the main graph, before any call is inlined or any edit made."""
        return self._decode(self.definitions[name], name, Ref.parse, {})

    def put(self, node: Node) -> None:
        """Replace the node of that name."""
        self._nodes[node.name] = node

    def add(self, name: str, op: str, inputs: Iterable[Ref], **attrs: Any) -> Ref:
        self.put(node := Node(self._unused(name), op, list(inputs), attrs))
        return Ref(node.name)

    def needed(self, fetches: Iterable[Ref], fed: Collection[Ref] = ()) -> list[Node]:
        """The nodes that `fetches` need, in an order to run them in. Unused results of a call are left out."""

        def lookup(name: str) -> Node:
            node = self[name]
            node.inputs = [ref if ref in fed else self.resolve(ref) for ref in node.inputs]
            return node

        return ancestry(lookup, [self.resolve(ref).node for ref in fetches if ref not in fed], fed)

    def resolve(self, ref: Ref) -> Ref:
        """`ref`, or where it is a call's result, the tensor that now gives that result."""
        if ref.node not in self._nodes and ref.node not in self.definitions:
            return ref
        self[ref.node]
        results = self._results.get(ref.node, ())
        return results[ref.port] if ref.port < len(results) else ref

    def _decode(self, definition: Any, name: str, parse: Callable[[str], Ref], of_caller: Mapping[str, Any]) -> Node:
        try:
            attrs = decode_attrs(definition.attr, of_caller)
            check_kinds(definition.op, attrs)
        except ModelError as error:
            raise ModelError(f"Node {name!r} is damaged: {error}.") from None
        old_placeholder = definition.op == "Placeholder" and self._version <= _LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS
        if old_placeholder and attrs.get("shape") == ():
            attrs["shape"] = None
        inputs = [parse(text) for text in definition.input if not text.startswith("^")]
        after = [parse(text[1:]).node for text in definition.input if text.startswith("^")]
        return Node(name, definition.op, inputs, attrs, after)

    def _callee(self, node: Node) -> FunctionRef | None:
        if node.op in self.functions:
            return FunctionRef(node.op, node.attrs)
        if node.op == tensorrt.ENGINE_OP:
            segment = tensorrt.native_segment(node, self.functions)
            self.functions[segment.signature.name], self.unwrapped[node.name] = segment, node.op
            return FunctionRef(segment.signature.name, {})
        if node.op not in _CALL_OPS:
            return None
        if node.op == "TPUPartitionedCall":
            del node.inputs[-1:]  # which core to run on
        function = node.attrs.get("f")
        if not isinstance(function, FunctionRef) or function.name not in self.functions:
            raise ModelError(f"Node {node.name!r} calls a function that is not in the graph's library.")
        return function

    def _inline(self, call: Node, callee: FunctionRef) -> None:
        function, depth = self.functions[callee.name], self._depths.get(call.name, 0) + 1
        parameters = [parameter.name for parameter in function.signature.input_arg]
        if len(self._nodes) + self._inlined_size(callee.name, depth) > MAX_NODES:
            raise UnsupportedError(
                f"With the calls in {callee.name!r} inlined, the graph has over {MAX_NODES:,} nodes."
            )
        if len(parameters) != len(call.inputs):
            raise ModelError(f"Node {call.name!r} does not give {callee.name!r} its {len(parameters)} arguments.")
        definitions = {definition.name: definition for definition in function.node_def}
        names = {local: self._unused(f"{call.name}/{local}") for local in (*parameters, *definitions)}

        def parse(text: str) -> Ref:
            local, *output = text.split(":")
            if local not in names or (len(output) == 2 and not output[1].isdecimal()):
                raise ModelError(f"The function {callee.name!r} refers to {text!r}, which is not in it.")
            if len(output) != 2 or local not in definitions:
                return Ref(names[local])
            return Ref(names[local], self._first_port(definitions[local], output[0], callee) + int(output[1]))

        body = [Node(names[local], "Identity", [ref]) for local, ref in zip(parameters, call.inputs, strict=True)]
        for node in body:
            node.after = list(call.after)
        for local, definition in definitions.items():
            body.append(node := self._decode(definition, names[local], parse, callee.attrs))
            node.after += [] if node.inputs else call.after
        # Whoever uses one of a call's results also gets its side effects.
        effects = [parse(local).node for local in function.control_ret.values()]
        results = [
            Node(
                self._unused(f"{call.name}/return:{port}"), "Identity", [parse(function.ret[result.name])], {}, effects
            )
            for port, result in enumerate(function.signature.output_arg)
        ]
        self._results[call.name] = [Ref(result.name) for result in results]
        # Old functions list no effects, and have them behind their results.
        awaited = effects or [result.name for result in results if function.signature.is_stateful]
        self._nodes[call.name] = Node(call.name, "NoOp", after=[*call.after, *awaited])
        for node in (*body, *results):
            self._nodes[node.name], self._depths[node.name] = node, depth

    def _inlined_size(self, name: str, depth: int) -> int:
        """Counted before the work is done, since a few calls can stand for any number of nodes."""
        if depth > MAX_CALL_DEPTH:
            raise UnsupportedError(
                f"The function {name!r} is recursive, or calls are nested over {MAX_CALL_DEPTH} deep."
            )
        if name not in self._sizes:
            nodes = self.functions[name].node_def
            called = (each for node in nodes for each in _named_functions(node) if each in self.functions)
            self._sizes[name] = len(nodes) + sum(self._inlined_size(each, depth + 1) for each in called)
        return self._sizes[name]

    def _unused(self, name: str) -> str:
        while name in self._nodes or name in self.definitions:
            name += "_"
        return name

    def _first_port(self, definition: Any, output: str, callee: FunctionRef) -> int:
        outputs = _OUTPUT_NAMES.get(definition.op, [])
        if definition.op in self.functions:
            outputs = [result.name for result in self.functions[definition.op].signature.output_arg]
        port = 0
        for name, _, length_attr in (entry.partition("*") for entry in outputs):
            if name == output:
                return port
            length = decode_attrs(definition.attr, callee.attrs).get(length_attr, 0) if length_attr else 1
            port += length if isinstance(length, int) else len(length)
        if outputs and output:
            raise ModelError(f"In the function {callee.name!r}, node {definition.name!r} has no output {output!r}.")
        return 0


def _named_functions(definition: Any) -> list[str]:
    if definition.op not in _CALL_OPS and definition.op not in FUNCTIONAL_OPS:
        return [definition.op]
    return [function.name for value in definition.attr.values() for function in (value.func, *value.list.func)]


def _without_accelerator(node: Node) -> Node | None:
    """What stands in for a node that only hands work to a TPU, or plans to TensorRT."""
    if node.op in ("TPUCompilationResult", "TPUReplicateMetadata", *tensorrt.CACHE_OPS):
        return Node(node.name, "NoOp", after=node.after)
    # Where the replicas get different data, the input is a place to cut the graph at, as an iterator is.
    shared = node.op == "TPUReplicatedInput" and (
        len(set(node.inputs)) == 1 or node.attrs.get("T") == TfType("resource")
    )
    if shared or node.op == "TPUReplicatedOutput":
        return Node(node.name, "Identity", node.inputs[:1], after=node.after)
    return None
