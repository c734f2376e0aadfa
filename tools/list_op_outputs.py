"""Write the names of the outputs of each TensorFlow op that has several, from TensorFlow's own registry."""

import json
from pathlib import Path

TARGET = Path(__file__).parents[1] / "src/graphkiln/tfgraph/op_outputs.json"


def op_outputs():
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    definitions = filter(None, map(op_def_registry.get, sorted(dir(tf.raw_ops))))
    return {
        definition.name: [
            "*".join(filter(None, [output.name, output.number_attr or output.type_list_attr]))
            for output in definition.output_arg
        ]
        for definition in definitions
        if len(definition.output_arg) > 1
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(op)}: {json.dumps(outputs)}" for op, outputs in op_outputs().items())
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n")
