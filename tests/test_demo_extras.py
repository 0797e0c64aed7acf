"""The paper commands without the `demos` extra. test_install.py runs those that need none of it."""

import re
import runpy
import sys
import tomllib

import pytest
from job_runner import ROOT

import amcn
from demos.amcn import main as amcn_command
from demos.amcn import methods as amcn_methods
from demos.extras import PACKAGE_BY_MODULE
from runtime import processes


def test_checked_packages_equal_the_demos_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["optional-dependencies"]["demos"]
    assert {re.match(r"[\w-]+", r)[0] for r in requirements} == set(PACKAGE_BY_MODULE.values())


@pytest.mark.parametrize(
    "paper, module",
    [("amcn", "sklearn"), ("lagoon", "mujoco"), ("lagoon", "scipy"), ("seqco", "rouge_score")],
)
def test_missing_package_exits_before_creating_output(paper, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)  # importlib treats None as not installed
    monkeypatch.setattr(processes, "restart_with_cpu_settings", lambda: None)  # it calls execve
    monkeypatch.setattr(sys, "argv", [paper, "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit) as raised:
        runpy.run_path(str(ROOT / f"{paper}.py"), run_name="__main__")
    (line,) = raised.value.code.splitlines()
    assert f'requires {PACKAGE_BY_MODULE[module]}; run pip install "async-ppo[demos]"' in line
    assert not (tmp_path / "out").exists()


def test_amcn_requires_scikit_learn_only_for_ridge_and_boosting(tmp_path, monkeypatch):
    for name in ["sklearn", *(name for name in sys.modules if name.startswith("sklearn."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(amcn_methods, "SETTINGS", {"amcn": amcn.Settings(epochs=1)})
    for method in ("ridge", "boosting"):
        with pytest.raises(SystemExit, match=f"--methods {method} requires scikit-learn"):
            amcn_command.run(amcn_command.Options(methods=("mean", method), out=str(tmp_path)))
    amcn_command.run(amcn_command.Options(methods=("mean", "gcn"), out=str(tmp_path)))
    assert (tmp_path / "results.json").exists()
