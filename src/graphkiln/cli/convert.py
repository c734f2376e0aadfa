"""`graphkiln convert`, with the flags of `saved_model_cli convert`."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln.errors import InputError

_ACCEPTED = "Accepted, with no effect."


def convert(
    method: Annotated[str, typer.Argument(metavar="tensorrt", help="The word that saved_model_cli needed.")],
    folder: Annotated[Path, typer.Option("--dir", help="The SavedModel.")],
    output: Annotated[Path, typer.Option("--output_dir", help="The folder to write the engine in.")],
    tags: Annotated[str | None, typer.Option("--tag_set", help="With commas between.")] = None,
    precision: Annotated[str, typer.Option("--precision_mode", help="FP32, FP16 or INT8.")] = "FP32",
    batch: Annotated[int, typer.Option("--max_batch_size", min=1, help="Prepare for batches up to this.")] = 1,
    workspace: Annotated[int | None, typer.Option("--max_workspace_size_bytes", help=_ACCEPTED)] = None,
    segment: Annotated[int | None, typer.Option("--minimum_segment_size", help=_ACCEPTED)] = None,
    dynamic: Annotated[str | None, typer.Option("--is_dynamic_op", help=_ACCEPTED)] = None,
    old: Annotated[str | None, typer.Option("--convert_tf1_model", help=_ACCEPTED)] = None,
) -> None:
    """Build an engine, with the flags of TensorFlow's `saved_model_cli convert`."""
    from graphkiln.trt_convert.conversion import Conversion
    from graphkiln.trt_convert.parameters import TrtConversionParams, notice

    if method != "tensorrt":
        raise InputError(f"Unknown conversion {method!r}. The only one is 'tensorrt'.")
    notice(
        max_workspace_size_bytes=workspace, minimum_segment_size=segment, is_dynamic_op=dynamic, convert_tf1_model=old
    )
    conversion = Conversion(folder, TrtConversionParams(precision_mode=precision, max_batch_size=batch), tags)
    engine = conversion.build()
    conversion.save(output)
    print(engine.report)
    print(f"Wrote the engine to {output}. Serve it with `graphkiln serve`.")
