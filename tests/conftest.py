import os

import pytest

from graphkiln.runtime.devices import has_driver

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # TensorFlow's own kernels are the reference


def pytest_addoption(parser):
    parser.addoption("--recorded", help="A file from `python -m tests.ops.record`, for a machine with no TensorFlow.")
    parser.addoption("--apart", action="store_true", help="Allocate each buffer by itself, for compute-sanitizer.")


def pytest_collection_modifyitems(items):
    # The kernel language is either interpreted or compiled for the life of a process.
    if has_driver():
        marker, reason = "interpreter", "kernels run on the GPU here"
    else:
        marker, reason = "gpu", "needs an NVIDIA GPU"
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_fallback():
    """Otherwise TensorFlow would stand in for any lowering that is broken, and then agree with itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphkiln.ops.fallback.is_installed", lambda: False)
        yield
