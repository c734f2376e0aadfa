"""Each page's commands and code run in order, in a folder of stand-ins, and print what the page shows."""

import doctest
import re
import shutil
import socket
import subprocess
import tomllib
from contextlib import ExitStack

import pytest
import typer

from graphkiln import cli
from tests.manual import stand_ins
from tests.manual.blocks import Command, steps
from tests.serve.launch import Server
from tests.support.commands import run_command
from tests.support.paths import PAGES, ROOT

NOT_RUN = {
    r"pip install|python3 -m venv|\. \.venv": "it installs from the network, as CI has just done",
    r"^(\w+=\S+ |compute-sanitizer .*)?pytest |tests\.ops\.record": "it runs these tests",
    r"python (-m )?benchmarks[./]": "it is a benchmark, which takes minutes, large models or a GPU",
    r"micromamba|examples/training/": "it trains the example models again, one of them in Python 3.7",
    r"run_onnx": "it needs ONNX Runtime's C++ package; tests/export/test_cpp.py runs it where that is",
    r"--op-library": "it needs a user's own library of ops",
    r"^@(lowers|rule|block)\(": "it is an excerpt of the source",
}
"""These are checked as far as they can be without running them."""
TESTED_ELSEWHERE = {"deployment.md"}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    stand_ins.write_all(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


class Reader:
    """Follows a page. A server runs until the next one starts, on loopback and on free ports."""

    def __init__(self, capsys, servers):
        self._capsys, self._servers, self._server, self._names = capsys, servers, None, {}

    def follow(self, step):
        if not isinstance(step, Command):
            exec(self._addressed(step), self._names)
            return
        status, printed, errors = self._run(step.words)
        assert status == step.status, f"{step}\n{printed}{errors}"
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert not step.shown or doctest.OutputChecker().check_output(step.shown, printed, flags), f"{step}\n{printed}"

    def _run(self, words):
        self._capsys.readouterr()
        if words[:2] == ["graphkiln", "serve"]:
            self._servers.close()
            local = {"0.0.0.0": "127.0.0.1", "8501": free_port()}
            self._server = self._servers.enter_context(Server(*(local.get(word, word) for word in words[2:])))
            return 0, "", ""
        if words[0] == "graphkiln":
            return run_command(self._capsys, *words[1:], *["--seconds=0"] * (words[1] == "bench"))
        assert words[0] in ("cp", "curl", "mkdir"), f"Run {words[0]} here, or list it in NOT_RUN with the reason."
        done = subprocess.run(list(map(self._addressed, words)), capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    def _addressed(self, text):
        return re.sub(r"localhost:(8000|8501)", lambda _: self._server.http, text)


def free_port():
    """For TensorFlow Serving's REST flag, where 0 means none."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def check_without_running(step):
    if not isinstance(step, Command):
        compile(step, "the page", "exec")
        return
    if step.words[0] == "graphkiln":
        typer.main.get_command(cli.app).commands[step.words[1]].make_context(step.words[1], step.words[2:])
    for extras in re.findall(r"\.\[(.*?)\]", str(step)):
        assert set(extras.split(",")) <= EXTRAS.keys(), step
    for path in re.findall(r" ((?:benchmarks|examples|tests)/[^\s{]*)", str(step)):
        assert any(ROOT.glob(f"{path}*")), step
    for module in re.findall(r"python -m ((?:benchmarks|tests)\S+)", str(step)):
        path = ROOT / module.replace(".", "/")
        source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert all(f'"{word}"' in source for word in step.words if word.startswith("--")), step


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in TESTED_ELSEWHERE and "```" in page.read_text()],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_page_can_be_followed(page, files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader", symlinks=True))
    monkeypatch.setattr("graphkiln.ops.fallback.is_installed", lambda: True)
    with ExitStack() as servers:
        reader = Reader(capsys, servers)
        for step in steps(page):
            is_listed = any(re.search(pattern, str(step)) for pattern in NOT_RUN)
            (check_without_running if is_listed else reader.follow)(step)


def test_nothing_is_listed_as_not_run_that_no_page_has():
    texts = [str(step) for page in PAGES if page.name not in TESTED_ELSEWHERE for step in steps(page)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in texts)] == []
