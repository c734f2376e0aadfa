"""Find out what kind of model a file holds, and read it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError, listing
from graphkiln.formats import keras
from graphkiln.formats.bundle import Bundle
from graphkiln.formats.locate import locate, open_checkpoint, prefix_of
from graphkiln.formats.pieces import Checkpoint
from graphkiln.formats.schemas import tensorflow as pb

MAX_FILE_SIZE = 2**31 - 1  # protobuf's own limit


@dataclass(frozen=True)
class Source:
    """A model as TensorFlow wrote it."""

    kind: Literal["graphdef", "saved_model", "checkpoint", "keras"]
    meta_graph: Any
    """A MetaGraphDef. For a bare GraphDef, only its `graph_def` is set."""
    variables: Checkpoint | None = None
    path: Path = Path()
    """The file that holds the graph. A SavedModel's assets are beside it."""
    tag_sets: Sequence[Sequence[str]] = ()
    scratch: Any = field(default=None, repr=False)
    """The temporary folder of a Keras model's export, which lasts as long as this does."""


def read_source(path: Path, tags: Sequence[str] | None = None) -> Source:
    path = locate(path)
    if keras.is_keras(path):
        source = _exported(path)
    else:
        content = _read_file(path)
        source = _recognised(_parse_binary(content) or _parse_text(path, content), path, tags)
    if tags and source.kind != "saved_model":
        raise ModelError(f"{path} is not a SavedModel, so it has no tags.")
    return source


def _exported(path: Path) -> Source:
    scratch = keras.export(path)
    return replace(read_source(Path(scratch.name)), kind="keras", tag_sets=(), scratch=scratch)


def _recognised(message: Any, path: Path, tags: Sequence[str] | None) -> Source:
    if message.DESCRIPTOR.name == "SavedModel":
        tag_sets = [list(each.meta_info_def.tags) for each in message.meta_graphs]
        variables = Bundle(path.parent / "variables" / "variables")
        return Source("saved_model", message.meta_graphs[_tagged(tag_sets, tags)], variables, path, tag_sets)
    if not message.HasField("meta_info_def") and not message.HasField("saver_def") and path.suffix != ".meta":
        return Source("graphdef", message, path=path)
    prefix = prefix_of(path)
    return Source("checkpoint", message, None if prefix == path else open_checkpoint(prefix) or Bundle(prefix), path)


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise ModelError(f"{path} is not a TensorFlow graph: no graph file can be over 2 GB.")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _blank(form: str) -> tuple[Any, Any]:
    """A SavedModel or a MetaGraphDef, and the part of it that a file of this form fills."""
    message = pb.SavedModel() if form == "SavedModel" else pb.MetaGraphDef()
    return message, message.graph_def if form == "GraphDef" else message


def _parse_binary(content: bytes) -> Any:
    for form in ("GraphDef", "SavedModel", "MetaGraphDef"):
        message, part = _blank(form)
        try:
            part.ParseFromString(content)
        except DecodeError:
            continue
        if _has_nodes(message):
            return message
    return None


_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+(\w+)")
_TEXT_FORMS = {
    **dict.fromkeys((b"node", b"library", b"versions", b"version"), "GraphDef"),
    **dict.fromkeys((b"saved_model_schema_version", b"meta_graphs"), "SavedModel"),
    **dict.fromkeys((b"meta_info_def", b"graph_def"), "MetaGraphDef"),
}


def _parse_text(path: Path, content: bytes) -> Any:
    """The last resort, so it fails with the best guess at what the file is."""
    reason, first = _what_it_is(content), _FIRST_FIELD.match(content)
    if not reason and first and first[1] in _TEXT_FORMS:
        message, part = _blank(_TEXT_FORMS[first[1]])
        try:
            # Comments may be in any encoding, and TensorFlow escapes all else.
            text = content.decode("utf-8-sig", "replace")
            text_format.Parse(text, part, descriptor_pool=pb.pool, allow_unknown_field=True)
        except (text_format.ParseError, ValueError) as error:
            reason = f"its text is truncated or damaged ({str(error)[:200].rstrip('.')})"
        except RecursionError:
            reason = "its text is nested too deeply"
        else:
            if _has_nodes(message):
                return message
            reason = "it has no nodes, or one with no name or no op"
    reason = reason or "it is truncated or damaged, or is another kind of file"
    raise ModelError(f"{path} is not a TensorFlow GraphDef, SavedModel or checkpoint: {reason}.")


def _has_nodes(message: Any) -> bool:
    graphs = [each.graph_def for each in getattr(message, "meta_graphs", [message])]
    return bool(graphs) and all(graph.node and all(node.name and node.op for node in graph.node) for graph in graphs)


def _tagged(tag_sets: Sequence[Sequence[str]], tags: Sequence[str] | None) -> int:
    """With no `tags`, the only graph, the one for serving, or the untagged one that a Hub module has for inference."""
    if tags is None and len(tag_sets) == 1:
        return 0
    sets = list(map(set, tag_sets))
    for wanted in [{"serve"}, set()] if tags is None else [set(",".join(tags).split(",")) - {""}]:
        if wanted in sets:
            return sets.index(wanted)
    if tags is None and len(serving := [index for index, each in enumerate(sets) if "serve" in each]) == 1:
        return serving[0]
    raise ModelError(
        f"The SavedModel has no graph tagged {','.join(['serve'] if tags is None else tags)!r}. "
        f"Its tag sets are {listing(map(','.join, tag_sets))}. Choose one with --tags."
    )


_FIRST_BYTES = {
    rb"\Z": "it is empty",
    rb"PK\x03\x04": "it is a zip archive; unpack it",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it",
    rb".{257}ustar": "it is a tar archive; unpack it",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"....TFL3": "it is a TensorFlow Lite model",
    rb"ftrt|ptrt": "it is a TensorRT plan",
    rb"\x08[\x03-\x10]\x12.(pytorch|tf2onnx|keras2onnx|onnx|skl2onnx)": "it is an ONNX model",
    rb"\s*<(?i:!doctype|html)": "it is a web page, such as a failed download leaves",
    rb"\s*\{\s*\"": "it is JSON",
    rb"\xff\xfe|\xfe\xff": "it is text in UTF-16; save it as UTF-8",
}


def _what_it_is(content: bytes) -> str | None:
    return next((kind for start, kind in _FIRST_BYTES.items() if re.match(start, content, re.DOTALL)), None)
