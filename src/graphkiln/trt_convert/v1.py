"""The converter of TensorFlow 1. Where that gave a GraphDef, this gives an engine."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.engine import Engine
from graphkiln.engine.pipeline import Names
from graphkiln.tfgraph import Ref
from graphkiln.trt_convert.conversion import Conversion, PathLike
from graphkiln.trt_convert.parameters import (
    DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    TrtConversionParams,
    TrtPrecisionMode,
    UsageError,
    notice,
)

Feeder = Callable[[], Mapping[Any, Any]]
"""Gives values by the names of tensors."""


class TrtGraphConverter:
    def __init__(
        self,
        input_saved_model_dir: PathLike | None = None,
        input_saved_model_tags: Names = None,
        input_saved_model_signature_key: str | None = None,
        input_graph_def: Any = None,
        nodes_denylist: Sequence[Any] | None = None,
        max_batch_size: int = 1,
        max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
        precision_mode: str = TrtPrecisionMode.FP32,
        minimum_segment_size: int = 3,
        is_dynamic_op: bool = False,
        maximum_cached_engines: int = 1,
        use_calibration: bool = True,
        *,
        nodes_blacklist: Sequence[Any] | None = None,
        session_config: Any = None,
    ) -> None:
        """For a GraphDef, the nodes that are listed are its outputs."""
        if (input_saved_model_dir is None) == (input_graph_def is None):
            raise UsageError("Give either input_saved_model_dir or input_graph_def.")
        notice(session_config=session_config)
        params = TrtConversionParams(
            max_workspace_size_bytes,
            precision_mode,
            minimum_segment_size,
            maximum_cached_engines,
            use_calibration,
            is_dynamic_op=is_dynamic_op or None,
            max_batch_size=max_batch_size,
        )
        kept = [getattr(each, "name", each) for each in nodes_denylist or nodes_blacklist or ()]
        if input_saved_model_dir is not None:
            notice(nodes_denylist=kept or None)
            tags, key = input_saved_model_tags, input_saved_model_signature_key
            self._conversion = Conversion(input_saved_model_dir, params, tags, key)
            return
        self._folder = tempfile.TemporaryDirectory()
        (path := Path(self._folder.name, "input_graph_def.pb")).write_bytes(input_graph_def.SerializeToString())
        self._conversion = Conversion(path, params, outputs=kept or None)

    def convert(self) -> Engine | None:
        """Build and verify the engine. For INT8 with calibration, that is left to `calibrate`."""
        return None if self._conversion.calibrates else self._conversion.build()

    def calibrate(
        self,
        fetch_names: Sequence[str],
        num_runs: int,
        feed_dict_fn: Feeder | None = None,
        input_map_fn: Feeder | None = None,
    ) -> Engine:
        if not self._conversion.calibrates:
            raise UsageError("calibrate() is for INT8 with use_calibration.")
        if feed_dict_fn and not input_map_fn:
            feeds = (feed_dict_fn() for _ in range(num_runs))
            return self._conversion.build(map(self._by_key, feeds))
        if input_map_fn and not feed_dict_fn:
            return self._conversion.build(map(self._by_key, _evaluated(input_map_fn, num_runs)))
        raise UsageError("Give either feed_dict_fn or input_map_fn.")

    def save(self, output_saved_model_dir: PathLike) -> None:
        """Write a folder that `graphkiln.load` and `graphkiln serve` take."""
        self._conversion.save(output_saved_model_dir)

    def _by_key(self, feed: Mapping[Any, Any]) -> dict[str, Any]:
        """A session casts what it is fed to the tensor's type."""
        ends = {end.ref: (key, end.spec) for key, end in self._conversion.inputs.items()}
        call = {}
        for tensor, value in feed.items():
            name = getattr(tensor, "name", tensor)
            key, spec = ends.get(Ref.parse(name), (name, None))
            call[key] = np.asarray(value, spec.dtype if spec else None)
        return call


def _evaluated(input_map_fn: Feeder, runs: int) -> Iterator[Mapping[Any, Any]]:
    """The function makes TensorFlow's tensors, so TensorFlow has to run them."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        tensors = dict(input_map_fn())
    with closing(tf.Session(graph=graph, config=tf.ConfigProto(device_count={"GPU": 0}))) as session:
        yield from (session.run(tensors) for _ in range(runs))


def create_inference_graph(
    input_graph_def: Any,
    outputs: Sequence[Any] | None,
    max_batch_size: int = 1,
    max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    precision_mode: str = TrtPrecisionMode.FP32,
    minimum_segment_size: int = 3,
    is_dynamic_op: bool = False,
    maximum_cached_engines: int = 1,
    input_saved_model_dir: PathLike | None = None,
    input_saved_model_tags: Names = None,
    input_saved_model_signature_key: str | None = None,
    output_saved_model_dir: PathLike | None = None,
    session_config: Any = None,
) -> Engine:
    """Convert, and perhaps save, in one call. INT8 takes its ranges from the model's fake quantisation."""
    converter = TrtGraphConverter(
        input_saved_model_dir,
        input_saved_model_tags,
        input_saved_model_signature_key,
        input_graph_def,
        outputs,
        max_batch_size,
        max_workspace_size_bytes,
        precision_mode,
        minimum_segment_size,
        is_dynamic_op,
        maximum_cached_engines,
        use_calibration=False,
        session_config=session_config,
    )
    engine = converter.convert()
    assert engine is not None
    if output_saved_model_dir:
        converter.save(output_saved_model_dir)
    return engine
