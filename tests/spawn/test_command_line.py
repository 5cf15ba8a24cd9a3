"""A child process imports from where its parent does, whatever lies in the current folder."""

import subprocess
import sys

from noetic_otel._python import command_for


def test_a_child_has_its_parents_path_and_no_arguments(tmp_path, monkeypatch):
    (library := tmp_path / "it's a library").mkdir()
    (library / "child.py").write_text("import json, sys\ndef main(n): print(n, sys.argv[1:])")
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.setattr(sys, "path", [library, *sys.path])
    assert subprocess.check_output(command_for("child", 7), cwd=tmp_path) == b"7 []\n"


def test_an_entry_that_is_no_path_reaches_the_child_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text("import sys\ndef main(): print(*sys.path[:2])")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", "__editable__.shop.finder.__path_hook__", *sys.path])
    said = subprocess.check_output(command_for("child"), text=True)
    assert said == f"{tmp_path} __editable__.shop.finder.__path_hook__\n"
