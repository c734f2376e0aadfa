"""TF-TRT's Python API over `graphkiln.build`, so that old conversion scripts run. docs/migration.md has the changes."""

from graphkiln.trt_convert.parameters import (
    DEFAULT_TRT_CONVERSION_PARAMS,
    DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    TrtConversionParams,
    TrtPrecisionMode,
)
from graphkiln.trt_convert.v1 import TrtGraphConverter, create_inference_graph
from graphkiln.trt_convert.v2 import TrtGraphConverterV2

# Their names in `tf.experimental.tensorrt`.
ConversionParams = TrtConversionParams
Converter = TrtGraphConverterV2

__all__ = [
    "DEFAULT_TRT_CONVERSION_PARAMS",
    "DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES",
    "ConversionParams",
    "Converter",
    "TrtConversionParams",
    "TrtGraphConverter",
    "TrtGraphConverterV2",
    "TrtPrecisionMode",
    "create_inference_graph",
]
