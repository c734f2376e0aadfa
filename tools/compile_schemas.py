"""Compile each `.proto` schema to the `.binpb` file beside it. Run this after editing a schema."""

import subprocess
import sys
from pathlib import Path

SCHEMAS = Path(__file__).parents[1] / "src/graphkiln/formats/schemas"


def compile_schema(schema, target):
    flags = [f"--proto_path={schema.parent}", "--include_imports", f"--descriptor_set_out={target}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, schema.name], check=True)


if __name__ == "__main__":
    for schema in sorted(SCHEMAS.glob("*.proto")):
        compile_schema(schema, schema.with_suffix(".binpb"))
