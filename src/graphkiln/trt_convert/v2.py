"""The converter of TensorFlow 2."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from graphkiln.engine.pipeline import Names
from graphkiln.engine.signatures import SignatureFunction
from graphkiln.samples import open_samples
from graphkiln.trt_convert.conversion import Conversion, PathLike
from graphkiln.trt_convert.parameters import (
    DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    TrtConversionParams,
    TrtPrecisionMode,
    UsageError,
    notice,
)

InputFunction = Callable[[], Iterable[Any]]
"""Gives calls: each an array, or a list, tuple or dict of them."""


class TrtGraphConverterV2:
    def __init__(
        self,
        input_saved_model_dir: PathLike | None = None,
        input_saved_model_tags: Names = None,
        input_saved_model_signature_key: str | None = None,
        use_dynamic_shape: bool | TrtConversionParams | None = None,
        dynamic_shape_profile_strategy: str | None = None,
        max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
        precision_mode: str = TrtPrecisionMode.FP32,
        minimum_segment_size: int = 3,
        maximum_cached_engines: int = 1,
        use_calibration: bool = True,
        allow_build_at_runtime: bool = True,
        conversion_params: TrtConversionParams | None = None,
    ) -> None:
        if input_saved_model_dir is None:
            raise UsageError("Give the model as input_saved_model_dir.")
        if isinstance(use_dynamic_shape, tuple):  # older versions took the parameters in this place
            conversion_params, use_dynamic_shape = use_dynamic_shape, None
        notice(use_dynamic_shape=use_dynamic_shape, dynamic_shape_profile_strategy=dynamic_shape_profile_strategy)
        params = conversion_params or TrtConversionParams(
            max_workspace_size_bytes,
            precision_mode,
            minimum_segment_size,
            maximum_cached_engines,
            use_calibration,
            allow_build_at_runtime,
        )
        params = TrtConversionParams(**params._asdict())  # they may be TensorFlow's own
        self._conversion = Conversion(
            input_saved_model_dir, params, input_saved_model_tags, input_saved_model_signature_key
        )

    def convert(self, calibration_input_fn: InputFunction | None = None) -> SignatureFunction:
        """Build and verify the engine."""
        if self._conversion.calibrates != bool(calibration_input_fn):
            raise UsageError("Give calibration_input_fn for INT8 with use_calibration, and for nothing else.")
        return SignatureFunction(self._conversion.build(calibration_input_fn() if calibration_input_fn else None))

    def build(self, input_fn: InputFunction) -> None:
        """Have kernels ready for the shapes of these calls. Their values do not matter."""
        engine = self._conversion.engine
        samples = open_samples(input_fn(), engine.model)
        batch = max((len(array) for call in samples.calls() for array in call.values() if array.ndim), default=1)
        if engine.batchable and batch > min((each.largest[0] for each in engine.ranges.values()), default=1):
            engine = self._conversion.build(batch=batch)
        for call in samples.calls():
            engine.prepare_for(call)

    def summary(
        self, line_length: int = 160, detailed: bool = True, print_fn: Callable[[str], object] | None = None
    ) -> None:
        """The signature and the build's report, and if `detailed`, each layer's precision."""
        engine = self._conversion.engine
        assert engine.report is not None
        lines = [f"{'Input':11}{name!r}: {spec}" for name, spec in engine.inputs.items()]
        lines += [f"{'Output':11}{name!r}: {spec}" for name, spec in engine.outputs.items()]
        lines += str(engine.report).splitlines()
        lines += [f"{each.op:11}{each.node!r}: {each.precision}" for each in engine.report.layers if detailed]
        for line in lines:
            for piece in textwrap.wrap(line, line_length, subsequent_indent=" " * 11):
                (print_fn or print)(piece)

    def save(
        self, output_saved_model_dir: PathLike, save_gpu_specific_engines: bool = True, options: Any = None
    ) -> None:
        """Write a folder that `graphkiln.load` and `graphkiln serve` take."""
        notice(save_gpu_specific_engines=None if save_gpu_specific_engines else False, options=options)
        self._conversion.save(output_saved_model_dir)
