"""Run an engine on more samples than fit in one call."""

import numpy as np

from graphkiln.engine.engine import Engine
from graphkiln.errors import InputError
from graphkiln.samples import Arrays, Samples
from graphkiln.signature import shape_text

_BATCH = 32


def answers_for(engine: Engine, samples: Samples) -> Arrays:
    """A call is split or joined only if that is proved to change no answer."""
    samples.in_rows = engine.runs_rows_apart
    answers = [engine.run(batch.inputs) for batch in samples.batches([usual_batch(engine)])]
    return {name: _joined(name, [each[name] for each in answers]) for name in engine.outputs}


def usual_batch(engine: Engine) -> int:
    return min((each.largest[0] for each in engine.ranges.values()), default=_BATCH)


def _joined(name: str, arrays: list[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    if len(shapes := {array.shape[1:]: array.shape for array in arrays}) > 1:
        raise InputError(
            f"Output {name!r} has the shapes {' and '.join(map(shape_text, list(shapes.values())[:2]))} for different "
            "samples, which do not make one array. Give samples of one size, or run them one at a time."
        )
    return np.concatenate(list(map(np.atleast_1d, arrays)))
