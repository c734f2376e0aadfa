"""The inference graph as a plain SavedModel, with its weights as constants."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from graphkiln.errors import InputError, UnsupportedError, listing
from graphkiln.export.graph_def import GraphWriter
from graphkiln.export.portion import unused_name
from graphkiln.export.proof import Proof
from graphkiln.formats.assets import Assets, asset_paths
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.source import MAX_FILE_SIZE, Source
from graphkiln.formats.tensors import TfType, encode_tensor
from graphkiln.ops.fallback import encoded_attribute
from graphkiln.signature import Signature, TensorSpec
from graphkiln.tfgraph import InferenceGraph, Node, Ref
from graphkiln.tfgraph.batch import fixed_batch, with_free_batch
from graphkiln.verify.tensorflow import Job, TensorFlow, TensorFlowError

_TAGS = ["serve"]


def write(proof: Proof, folder: Path, source: Source, graph: InferenceGraph) -> list[str]:
    signature = proof.model.signature
    if graph.resources.lasting:
        raise UnsupportedError(f"Each call changes {listing(sorted(graph.resources.lasting))}, so it cannot be frozen.")
    if (batch := fixed_batch(graph)) and any((spec.shape or ())[:1] == (None,) for spec in signature.inputs.values()):
        graph = with_free_batch(graph, batch)
    nodes, ends, start = _standing_alone(graph, signature)
    constants = (node.attrs["value"] for node in nodes if node.op == "Const")
    if sum(each.nbytes for each in constants) > MAX_FILE_SIZE:
        raise UnsupportedError("The weights are over 2 GB, which no frozen graph can hold. Use --format onnx.")

    writer = GraphWriter(nodes, source.meta_graph.graph_def.versions.producer)
    inputs, outputs = ({key: writer.tensor(ref) for key, ref in side.items()} for side in ends)
    saved = pb.SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add(meta_info_def={"tags": _TAGS}, graph_def=writer.graph_def)
    served = meta_graph.signature_def["serving_default"]
    served.method_name = "tensorflow/serving/predict"
    for infos, tensors, specs in (
        (served.inputs, inputs, signature.inputs),
        (served.outputs, outputs, signature.outputs),
    ):
        for key, spec in specs.items():
            infos[key].CopyFrom(_tensor_info(tensors[key], spec))
    if start:
        meta_graph.collection_def["saved_model_main_op"].node_list.value.append(Ref.parse(writer.tensor(start)).node)
    (folder / "variables").mkdir(parents=True)
    for number, node in enumerate(_asset_nodes(nodes, source)):
        path = node.attrs["value"].item().decode(errors="surrogateescape")
        name = f"{number}_{PureWindowsPath(path).name}"
        (folder / "assets").mkdir(exist_ok=True)
        (folder / "assets" / name).write_bytes(Assets(source.path).read(path))
        meta_graph.asset_file_def.add(tensor_info={"name": writer.tensor(Ref(node.name))}, filename=name)
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString(deterministic=True))
    return _verified(proof, Job(folder, _TAGS, inputs), outputs)


def _standing_alone(graph: InferenceGraph, signature: Signature) -> tuple[list[Node], list[dict[str, Ref]], Ref | None]:
    """The nodes with a placeholder for each input, the two ends, and what TensorFlow must run as it loads them."""
    nodes = {node.name: node for node in graph.nodes}
    earlier: list[str] = []
    for node in graph.resources.setup:
        if node.name not in nodes:
            is_step = not any(ref.node == node.name for other in graph.resources.setup for ref in other.inputs)
            nodes[node.name] = replace(node, after=[*node.after, *earlier]) if is_step else node
            earlier = [node.name] if is_step else earlier
    start = None
    if earlier:
        start = Ref(unused_name("init", nodes))
        nodes[start.node] = Node(start.node, "NoOp", after=earlier)
    fed = {}
    for key, spec in signature.inputs.items():
        name = unused_name(key, nodes)
        nodes[name] = Node(
            name, "Placeholder", attrs={"dtype": TfType.numbered(_type_number(spec)), "shape": spec.shape}
        )
        fed[graph.inputs[key].ref] = Ref(name)
    rewired = [replace(node, inputs=[fed.get(ref, ref) for ref in node.inputs]) for node in nodes.values()]
    ends = [{key: fed.get(end.ref, end.ref) for key, end in side.items()} for side in (graph.inputs, graph.outputs)]
    return rewired, ends, start


def _asset_nodes(nodes: Sequence[Node], source: Source) -> Iterator[Node]:
    """The constants that hold a file's path. As it loads the model, TensorFlow puts the real one in their place."""
    names = {Ref.parse(tensor).node for tensor in asset_paths(source.meta_graph)}
    names.update(node.inputs[1].node for node in nodes if node.op.startswith("InitializeTableFromTextFile"))
    return (node for node in nodes if node.name in names and node.op == "Const")


def _type_number(spec: TensorSpec) -> int:
    return encode_tensor(np.empty(0, spec.dtype)).dtype


def _tensor_info(name: str, spec: TensorSpec) -> Any:
    return pb.TensorInfo(name=name, dtype=_type_number(spec), tensor_shape=encoded_attribute(spec.shape, "shape").shape)


def _verified(proof: Proof, job: Job, outputs: Mapping[str, str]) -> list[str]:
    try:
        tensorflow = TensorFlow(job)
    except TensorFlowError as error:
        return proof.failed(f"TensorFlow cannot load the export ({error}).")

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            answers, _ = tensorflow.ask("run", dict(zip(job.inputs, arrays, strict=True)), outputs)
        except TensorFlowError as error:
            raise InputError(str(error)) from None
        return [answers[key] for key in proof.model.signature.outputs]

    with closing(tensorflow):
        return proof(f"TensorFlow {tensorflow.ask('version')}", run)
