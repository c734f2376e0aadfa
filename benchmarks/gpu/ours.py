"""graphkiln's side of the benchmark."""

from collections import defaultdict

import numpy as np

import graphkiln
from benchmarks.gpu.peers import median_ms

EIGHT_BIT = ("int8", "fp8")
# The norm of the error, as a share of that of the answers. In 8 bits, each tie that rounds the other way spreads.
TOLERANCES = {"fp32": 1e-4, "tf32": 0.02, "fp16": 0.02, "bf16": 0.08, "int8": 0.1, "fp8": 0.2}


def error_of(answers, reference, precision):
    pairs = zip(answers, reference, strict=True)
    error = max(np.linalg.norm(got[: len(want)] - want) / np.linalg.norm(want) for got, want in pairs)
    if not error < TOLERANCES[precision]:
        raise ValueError(f"its answers are off by {error:.3g}")
    return error


def write_model(case, precision, folder):
    """Returns the path, options for `load`, and in 8 bits the answers for the first row."""
    from benchmarks.gpu.as_graphdef import write_graphdef

    name, outputs = write_graphdef(case, path := folder / f"{case.name}-{precision}.pb")
    if precision not in EIGHT_BIT:
        return path, {"outputs": outputs, "precision": precision}, None
    samples = [{name: case.sample(seed)[:1]} for seed in range(1, 4)]
    # Random weights do not survive 8 bits, so the build must be forced.
    options = {"precision": precision, "samples": samples, "calibrator": "max", "force": True}
    engine = graphkiln.build(path, outputs=outputs, device="cpu", target="cuda", **options)
    engine.save(path)
    return path, {}, list(engine.run({name: case.sample()[:1]}).values())


def time_ours(engine, case, reference, precision, show_kernels):
    import torch

    inputs = dict.fromkeys(engine.inputs, case.sample())
    engine.prepare_for(inputs)
    error = error_of(engine.run(inputs).values(), reference, precision)
    [runner] = engine.executor.runners
    ms = median_ms(runner.program_for(list(inputs.values()))[0].replay, torch.cuda.synchronize)
    if show_kernels:
        return ms, f"{error:.1e}", by_kind(engine.accelerator.profile(runner, list(inputs.values()))[1])
    return ms, f"{error:.1e}"


def by_kind(kernels):
    """How many kernels there are of each kind, their microseconds when each is timed alone, and their floors."""
    kinds = defaultdict(list)
    for each in kernels:
        first = each.ops.split()[0]
        is_layer = first in ("Conv", "JoinedConv", "MatMul")
        kinds[
            f"layers bound by {each.limit}" if is_layer else "attention" if first == "Attention" else "others"
        ].append(each)
    return "; ".join(
        f"{len(found)} {kind} {sum(k.ms for k in found) * 1000:.0f}/{sum(k.floor_ms for k in found) * 1000:.0f}"
        for kind, found in sorted(kinds.items())
    )
