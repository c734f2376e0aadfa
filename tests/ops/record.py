"""Save the table with TensorFlow's answers, for a machine that has a GPU but no TensorFlow.

python -m tests.ops.record FILE     then, there:     pytest --recorded FILE -m gpu
"""

import functools
import gzip
import os
import pickle
import sys
from pathlib import Path

from tests.ops import table


@functools.cache
def read(path):
    return pickle.loads(gzip.decompress(Path(path).read_bytes()))


if __name__ == "__main__":
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps({name: table.record(name) for name in table.cases()})))
