from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
GRAPH_DEF = EXAMPLES / "models/shapes_tf1/1/model.graphdef"
SAVED_MODEL = EXAMPLES / "models/shapes_tf2/1/model.savedmodel"
PAGES = [ROOT / "README.md", EXAMPLES / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHARED = ROOT.parent / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public models are not beside the project")
