"""Write what graphkiln needs to know of each TensorFlow op's outputs, from TensorFlow's own registry."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "src/graphkiln/tfgraph"


def definitions():
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    return list(filter(None, map(op_def_registry.get, sorted(dir(tf.raw_ops)))))


def op_outputs():
    """The names of the outputs of each op that has several."""
    return {
        definition.name: [
            "*".join(filter(None, [output.name, output.number_attr or output.type_list_attr]))
            for output in definition.output_arg
        ]
        for definition in definitions()
        if len(definition.output_arg) > 1
    }


def output_types():
    """The types of the outputs of each op, bar those that give one tensor of type `T`, or only handles."""
    types = {each.name: [_type(each, output) for output in each.output_arg] for each in definitions()}
    return {op: each for op, each in types.items() if each != ["T"] and set(each) - {"=resource", "=variant"}}


def _type(definition, output):
    """`N*T=float` is as many as the attribute N says, of the type that the attribute T gives, by default float."""
    from tensorflow.core.framework.types_pb2 import DataType

    attr = output.type_attr or output.type_list_attr
    default = output.type or next(each for each in definition.attr if each.name == attr).default_value.type
    text = f"{attr}={DataType.Name(default).removeprefix('DT_').lower()}" if default else attr
    return f"{output.number_attr}*{text}" if output.number_attr else text


if __name__ == "__main__":
    for name, table in {"op_outputs.json": op_outputs(), "output_types.json": output_types()}.items():
        lines = (f"{json.dumps(op)}: {json.dumps(outputs)}" for op, outputs in table.items())
        (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")
