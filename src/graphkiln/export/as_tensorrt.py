"""A TensorRT plan, verified if this machine can run it."""

from collections.abc import Mapping
from pathlib import Path

from graphkiln.errors import DeviceError, InputError
from graphkiln.export.proof import Proof
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.tensorrt import library
from graphkiln.runtime.tensorrt.compiler import Profile, compile_plan
from graphkiln.runtime.tensorrt.dialect import caveats, in_dialect
from graphkiln.runtime.tensorrt.execution import LoadedPlan
from graphkiln.signature import ShapeRange


def write(proof: Proof, path: Path, profile: Mapping[str, ShapeRange], capability: str | None) -> list[str]:
    tf32 = proof.precision == "tf32"
    path.write_bytes(compile_plan(proof.model, Profile(profile), tf32=tf32, capability=capability))
    card = f"compute capability {capability}" if capability else library.default_cards()
    lines = [f"Built by {library.title()} for {card}.", *caveats(proof.model.graph)]
    lines += [f"The plan takes {name!r} as {bounds}." for name, bounds in profile.items() if bounds.smallest]
    try:
        return lines + verify(proof, path)
    except DeviceError as error:
        lines.append(f"NOT VERIFIED in TensorRT. {error}")
    # What can still be ruled out is a fault in the way that the graph was written for TensorRT.
    on_cpu = Executor(in_dialect(proof.model.graph, capability), None)
    if failure := proof.failure("the form that TensorRT is given", on_cpu):
        return lines + proof.failed(failure)
    return [*lines, "The graph that TensorRT was given does give the engine's answers on the CPU."]


def verify(proof: Proof, path: Path) -> list[str]:
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the plan {path}: {error.strerror}.") from None
    return proof(library.title(), LoadedPlan(plan, proof.model.signature))


def profile_for(proof: Proof, ranges: Mapping[str, ShapeRange]) -> dict[str, ShapeRange]:
    """Each input's given range, or else the span of the samples, with the batches of any range that is given."""
    profile, specs = {}, proof.model.signature.inputs
    seen = [
        (len(batch.numbers), {name: batch.inputs[name].shape for name in specs}) for batch in proof.trials.batches()
    ]
    rows = [size for each in ranges.values() for size in (*each.smallest[:1], *each.largest[:1])]
    for name, spec in specs.items():
        shapes = [each[name] for _, each in seen]
        is_batched = bool(rows) and (spec.shape or ())[:1] == (None,)
        if is_batched and all(each[name][0] == count for count, each in seen):
            shapes = [(size, *shape[1:]) for shape in shapes for size in rows]
        free = [axis for axis, size in enumerate(spec.shape or ()) if size is None]
        is_known = bool(shapes) and (not proof.trials.on_probes or not free or (free == [0] and is_batched))
        if spec.shape is None or not (name in ranges or is_known):
            raise InputError(
                f"A TensorRT plan is built for a range of shapes, and input {name!r} is {spec}. Give the range with "
                "--shape, as in --shape image=1..64x299x299x3, or give --samples."
            )
        sizes = list(zip(*shapes, strict=True))
        profile[name] = ranges.get(name) or ShapeRange(tuple(map(min, sizes)), tuple(map(max, sizes)))
    return profile
