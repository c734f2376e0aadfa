"""Decide where each node can run, and say why of each that is not on the accelerator."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups
from graphkiln.ir.bodies import CONTROL, LOOP, bodies, carried_count
from graphkiln.ir.counting import counters
from graphkiln.ir.effects import ASSERT, IN_TENSORFLOW, READ_STATE, STATEFUL_IN_TENSORFLOW, WRITE_STATE
from graphkiln.ir.values import HOST, constant_of, dtype_of, operands, optional_operand, origin, shape_of
from graphkiln.runtime import loop_blocks, rounds, unrolling
from graphkiln.runtime.backend import Accelerator
from graphkiln.runtime.suppression import suppressions_in
from graphkiln.signature import STRING

CPU = "cpu"
PYTHON = "host"

# A product with a smaller matrix is done on the CPU sooner than its data can reach the GPU and come back.
_SMALLEST_MATRIX_IN_LOOP = 2**20  # elements


@dataclass(frozen=True)
class Placement:
    where: str
    """`CPU`, `PYTHON`, or an accelerator's name."""
    reason: str = ""
    """For a node that is not on the fastest device at hand."""
    advice: str = field(default="", compare=False)

    @property
    def why(self) -> str:
        return "; ".join(filter(None, (self.reason, self.advice)))

    def unless(self, obstacle: str) -> "Placement":
        return replace(self, advice=obstacle or "no change is needed")


HOST_OP = Placement(PYTHON, "this op runs only in Python; to do without it, cut the model with --inputs or --outputs")
CHECK = Placement(PYTHON, "it checks the data, in Python; a check of shapes goes away if --shape fixes them")
STATE_OP = Placement(PYTHON, "the model updates this variable or table, so it is kept between calls, which take turns")
TENSORFLOW_OP = Placement(
    PYTHON, "TensorFlow runs it, for want of a lowering; to do without, use --inputs or --outputs"
)
LIST_OP = Placement(
    PYTHON,
    "its list is kept in Python; a list is one tensor if it holds numbers of one shape and is written all at once, "
    "or once in each round of a loop that does not read it",
)
HOST_BODY = Placement(PYTHON, "its body has ops that run in Python, so Python steps through it; see those ops")
THREADED_BODY = Placement(PYTHON, "it decodes pictures, one on each core; to do without it, feed pixels with --inputs")
HEAVY_BODY = Placement(PYTHON, "Python steps through it so that its heavy layers can run on the GPU")
LIGHT_BODY = Placement(CPU, "no layer in this branch or loop is worth a trip to the GPU and back")
IN_BLOCKS = Placement(
    PYTHON,
    f"its rounds are too many, or not a fixed number, so Python takes them to the GPU {loop_blocks.ROUNDS} at a time",
    "a length that is fixed with --shape may let them all stay there",
)
SIZED_BY_DATA = Placement(
    CPU, "the shape of its result depends on the data, and GPU kernels are built for a shape; give it constant sizes"
)
ERRATIC_INPUT = Placement(
    CPU, "the shape of its input changes with the data; pad or resize to a fixed shape earlier in the model"
)
STRINGS = Placement(CPU, "it works on strings, which a GPU does not hold; feed numbers instead with --inputs")
ROW_OF_CAPTURED = Placement(
    CPU, "it picks one round's rows, which saves copying the whole tensor to the GPU each round; no change is needed"
)
TOO_LIGHT = Placement(CPU, "it is too little work to be worth a copy to the GPU and back; no change is needed")

_HOST_OPS = {
    ASSERT: CHECK,
    **dict.fromkeys((READ_STATE, WRITE_STATE), STATE_OP),
    **dict.fromkeys((IN_TENSORFLOW, STATEFUL_IN_TENSORFLOW), TENSORFLOW_OP),
}


@dataclass
class Survey:
    """What is found out about one graph: the whole, or the body of a branch or loop."""

    graph: Graph
    is_repeated: bool = False
    """Whether it lies within a loop."""
    is_unrolled: bool = False
    """Whether it is the body of a loop that the accelerator would write out."""
    placements: dict[Node, Placement] = field(default_factory=dict)
    heavy: set[Node] = field(default_factory=set)
    """The layers on the accelerator that make a trip there worth while."""
    sizes: set[Value] = field(default_factory=set)
    """The values that follow from shapes alone."""
    erratic: dict[Value, frozenset[Value]] = field(default_factory=dict)
    """The values whose shapes change with the data, each with those where that starts."""
    steps: dict[Node, dict[str, "Survey"]] = field(default_factory=dict)
    """The bodies of each branch and loop that Python steps through."""


def survey(graph: Graph, accelerator: Accelerator | None) -> Survey:
    """It is of a copy of `graph` if a loop has been cut into blocks."""
    found = _Surveyor(Survey(graph), accelerator).run()
    obstacles = unrolling.MIXED, unrolling.TOO_LONG, unrolling.UNCOUNTED
    loops = [node for node in graph if found.placements[node].advice in obstacles and loop_blocks.suits_blocks(node)]
    while loops:
        other = _Surveyor(Survey(loop_blocks.in_blocks(graph, loops)), accelerator).run()
        outers = {origin(node): node for node, inner in other.steps.items() if _unrolls(inner.values())}
        if all(origin(node) in outers for node in loops):
            other.placements |= {outers[origin(node)]: IN_BLOCKS for node in loops}
            return other
        loops = [node for node in loops if origin(node) in outers]
    return found


def _unrolls(surveys: Iterable[Survey]) -> bool:
    return any(node.op_type == LOOP for each in surveys for node in each.heavy)


def geometry_operands(node: Node) -> list[Value]:
    """The inputs whose values must be known before kernels can be built."""
    indices = () if node.domain else groups.SHAPE_OPERANDS.get(node.op_type, ())
    return [value for index in indices if (value := optional_operand(node, index)) is not None]


def reads_only_shape(node: Node) -> bool:
    return not node.domain and node.op_type in ("Shape", "Size")


class _Surveyor:
    def __init__(self, found: Survey, accelerator: Accelerator | None) -> None:
        self._found, self._accelerator = found, accelerator
        steady = (value for value in found.graph.inputs if value not in found.erratic)
        self._steady_sizes = {size for value in steady for size in shape_of(value) or ()}
        self._accepted: set[Value] = set()  # erratic, but a heavy layer has kernels built for each shape anyway
        self._folded = feeding_geometry(found.graph)  # the accelerator works these out as it builds kernels

    def run(self) -> Survey:
        placements, suppressions = self._found.placements, suppressions_in(self._found.graph)
        for node in self._found.graph:
            if node in placements:
                continue
            placements[node] = self._place(node)
            if self._accelerator is not None:
                self._follow_shapes(node, self._accelerator)
            if node in suppressions and placements[node].where != CPU:  # it takes them as one op, of fixed shapes
                placements |= dict.fromkeys(suppressions[node].nodes, placements[node])
        return self._found

    def _place(self, node: Node) -> Placement:
        if node.domain == HOST:
            return LIST_OP if node.op_type.startswith("List") else _HOST_OPS.get(node.op_type, HOST_OP)
        if node.domain == CONTROL:
            return self._place_control(node)
        if self._accelerator is None:
            return Placement(CPU)
        if not all(map(self._is_size, geometry_operands(node))):
            return SIZED_BY_DATA
        if self._unsteady(operands(node)) and (self._found.is_repeated or node.op_type not in groups.HEAVY):
            return ERRATIC_INPUT
        if any(dtype_of(value) == STRING for value in (*operands(node), *node.outputs)):
            return STRINGS
        is_stepped = self._found.is_repeated and not self._found.is_unrolled
        if is_stepped and node.op_type.startswith("Gather") and operands(node)[0].is_graph_input():
            return ROW_OF_CAPTURED
        if self._computes_sizes(node) and (node in self._folded or self._is_foldable(node)):
            self._folded.add(node)
        elif objection := self._accelerator.objection(node):
            return Placement(CPU, objection)
        elif self._is_heavy(node):
            self._found.heavy.add(node)
            self._accepted |= self._unsteady(operands(node))
        return Placement(self._accelerator.name)

    def _place_control(self, node: Node) -> Placement:
        accelerator, obstacle = self._accelerator, ""
        if accelerator and unrolling.is_worth_unrolling(node) and not accelerator.objection(node):
            obstacle = self._unroll(node, accelerator)
            if not obstacle:
                return Placement(accelerator.name)
        halves = rounds.split(node) if node.op_type == LOOP else None
        inner = {name: self._survey_body(node, body) for name, body in (halves or bodies(node)).items()}
        within = [placement for each in inner.values() for placement in each.placements.values()]
        stepped = [each for each in within if each.where == PYTHON]
        has_complex = any(dtype_of(value).kind == "c" for value in (*operands(node), *node.outputs))
        if has_complex or any(each != HEAVY_BODY for each in stepped):
            placement = THREADED_BODY if halves else HOST_BODY
        elif stepped or any(each.heavy for each in inner.values()):
            placement = HEAVY_BODY.unless(obstacle)
        else:
            return LIGHT_BODY.unless(obstacle) if accelerator else Placement(CPU)
        self._found.steps[node] = inner
        return placement

    def _unroll(self, loop: Node, accelerator: Accelerator) -> str:
        """Give the whole loop to the accelerator, or say what stands in the way."""
        body, carried = bodies(loop)["body"], carried_count(loop)
        pairs = list(zip(operands(loop)[1:], body.inputs, strict=True))
        if any(node.domain for node in body) or self._unsteady(operands(loop)) or unrolling.changing_shapes(loop):
            return unrolling.MIXED
        sizes = {inner for outer, inner in pairs[carried:] if self._is_size(outer) and self._is_folded(outer)}
        found = _Surveyor(Survey(body, True, is_unrolled=True, sizes={*counters(loop), *sizes}), accelerator).run()
        if any(each.where != accelerator.name for each in found.placements.values()):
            return unrolling.MIXED
        if obstacle := unrolling.obstacle(loop):
            return obstacle
        self._found.heavy.add(loop)
        self._folded.add(loop)
        self._found.sizes.update(itertools.compress(loop.outputs, (each in found.sizes for each in body.outputs[1:])))
        return ""

    def _survey_body(self, node: Node, body: Graph) -> Survey:
        found = Survey(body, self._found.is_repeated or node.op_type == LOOP)
        carried = carried_count(node) if node.op_type == LOOP else 0
        changing = unrolling.changing_shapes(node) if carried and self._accelerator else ()
        for index, (outer, inner) in enumerate(zip(operands(node)[1:], body.inputs, strict=True)):
            if self._unsteady([outer]) or inner in changing:
                found.erratic[inner] = frozenset([inner])
            elif index >= carried and self._is_size(outer):
                found.sizes.add(inner)
        return _Surveyor(found, self._accelerator).run()

    def _follow_shapes(self, node: Node, accelerator: Accelerator) -> None:
        placement, causes = self._found.placements[node], self._unsteady(operands(node))
        if self._computes_sizes(node) and not causes:
            self._found.sizes.update(node.outputs)
        elif placement.where != accelerator.name:
            is_cause = placement == SIZED_BY_DATA or node.domain or node.op_type in ("Compress", "NonZero", "Unique")
            for value in filter(self._has_new_inner_size, node.outputs):
                if is_cause or causes:
                    self._found.erratic[value] = frozenset({value, *causes} if is_cause else causes)

    def _unsteady(self, values: Iterable[Value]) -> set[Value]:
        return {cause for value in values for cause in self._found.erratic.get(value, ())} - self._accepted

    def _has_new_inner_size(self, value: Value) -> bool:
        """A free first size is a batch, for which there are buckets."""
        shape = shape_of(value)
        return shape is None or not all(isinstance(size, int) or size in self._steady_sizes for size in shape[1:])

    def _is_size(self, value: Value) -> bool:
        return value in self._found.sizes or constant_of(value) is not None

    def _computes_sizes(self, node: Node) -> bool:
        if node.domain or node.op_type in groups.RANDOM:
            return False
        return reads_only_shape(node) or all(map(self._is_size, operands(node)))

    def _is_foldable(self, node: Node) -> bool:
        """Not if a size comes from the CPU, as that of a tensor of strings does."""
        return reads_only_shape(node) or all(map(self._is_folded, operands(node)))

    def _is_folded(self, value: Value) -> bool:
        if (source := value.producer()) is None:
            return constant_of(value) is not None or (self._found.is_unrolled and value in self._found.sizes)
        return source in self._folded and self._found.placements[source].where != CPU

    def _is_heavy(self, node: Node) -> bool:
        smallest = _SMALLEST_MATRIX_IN_LOOP if self._found.is_repeated else 0
        return node.op_type in groups.RECURRENT or unrolling.is_layer_of(node, smallest)


def feeding_geometry(graph: Graph) -> set[Node]:
    found: set[Node | None] = set()
    for node in reversed(graph):
        if node.domain == CONTROL:  # it gives only sizes that follow from its counters
            found.discard(node)
        values = operands(node) if node in found and not reads_only_shape(node) else geometry_operands(node)
        found.update(value.producer() for value in values)
    return set(filter(None, found))
