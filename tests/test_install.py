"""The command starts at once, and says what to do when an extra or a GPU is missing."""

import importlib.metadata
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from graphkiln import DeviceError
from graphkiln.errors import install_command
from graphkiln.runtime import devices


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphkiln.cli", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert imported & {"aiohttp", "google.protobuf", "grpc", "numpy", "onnx", "rich"} == set()


@pytest.mark.parametrize(
    ("installer", "start"),
    [("pip", [sys.executable, "-m", "pip", "install"]), ("uv", ["uv", "pip", "install", "--python", sys.executable])],
)
def test_the_command_for_an_extra_asks_no_index_for_graphkiln(installer, start, monkeypatch):
    requires = ["numpy>=2", "uvloop; sys_platform != 'win32'", "ray[serve]>=2.50; extra == 'ray'", "x; extra == 'gpu'"]
    installed = SimpleNamespace(requires=requires, read_text={"INSTALLER": f"{installer}\n"}.get)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda _: installed)
    assert shlex.split(install_command("ray")) == [*start, "ray[serve]>=2.50"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what the driver answers, with None for no driver, and the vendor and class of the one card on the bus."""

    def machine(status, card=("0x10de", "0x030200")):
        (tmp_path / "card").mkdir()
        for name, text in zip(("vendor", "class"), card, strict=True):
            (tmp_path / "card" / name).write_text(f"{text}\n")
        monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(devices, "_driver_status", lambda: status)

    devices._warn_once.cache_clear()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return machine


@pytest.mark.parametrize(
    ("status", "cause"),
    [(None, "no driver offers it"), (803, "CUDA error 803"), (100, "unset CUDA_VISIBLE_DEVICES"), (0, "'torch>=")],
)
def test_auto_says_once_why_a_gpu_is_unused(machine, status, cause, monkeypatch, caplog):
    machine(status)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda _: None)
    assert [devices.open_accelerator("auto", "auto") for _ in range(2)] == [None, None]
    [warning] = caplog.messages
    assert warning.startswith("Running on the CPU. ") and cause in warning
    with pytest.raises(DeviceError, match=cause):
        devices.open_accelerator("cuda", "auto")


@pytest.mark.parametrize("card", [("0x8086", "0x030000"), ("0x10de", "0x020000")], ids=["other maker", "network"])
def test_with_no_gpu_auto_takes_the_cpu_quietly(machine, card, caplog):
    machine(None, card)
    assert (devices.open_accelerator("auto", "auto"), caplog.messages) == (None, [])
    with pytest.raises(DeviceError, match=r"No NVIDIA GPU was found.*--device cpu"):
        devices.open_accelerator("cuda", "auto")
