"""Several CPU devices, and several processes. JAX fixes its devices at start-up, so each test runs a script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

SCRIPT = str(Path(__file__).with_name("on_devices.py"))


def environment(devices):
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.config.read("jax_disable_most_optimizations"))}
    return os.environ | quick | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def test_four_devices():
    subprocess.run([sys.executable, SCRIPT], env=environment(4), check=True, timeout=280)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, SCRIPT, address, str(rank)], env=environment(1)) for rank in (0, 1)]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
