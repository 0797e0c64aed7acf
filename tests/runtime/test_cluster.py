"""What is refused before the nodes meet. tests/end_to_end/test_nodes.py has the rest."""

import pytest
from job_runner import assert_launch_fails

from async_ppo import run_training
from runtime import cluster
from runtime.config import Config


def set_torchrun_variables(monkeypatch, **variables):
    defaults = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    for name, value in (defaults | variables).items():
        monkeypatch.setenv(name, value)


def test_world_size_without_torchrun_is_one_node(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert cluster.count_nodes() == 1


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"LOCAL_WORLD_SIZE": "2"}, "needs --nproc-per-node 1, not 2"),
        ({"TORCHELASTIC_USE_AGENT_STORE": "False"}, "need torchrun's store"),
    ],
)
def test_unsupported_torchrun_settings_are_refused(variables, expected, monkeypatch, tmp_path):
    set_torchrun_variables(monkeypatch, **variables)
    assert_launch_fails(tmp_path / "run", "", expected)


def test_python_api_refuses_several_nodes(monkeypatch):
    set_torchrun_variables(monkeypatch)
    with pytest.raises(ValueError, match="runs on one node"):
        run_training(Config())


def test_default_interface_is_that_of_route_to_first_node():
    assert cluster.select_interface(None, "127.0.0.1") == ("lo", "127.0.0.1")


def test_tensor_parallel_size_needs_vllm(tmp_path):
    assert_launch_fails(tmp_path / "run", "--tensor-parallel-size 2", "needs --engine vllm")
