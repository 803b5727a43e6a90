"""Run as a script under torchrun, this file saves the gradient of one step."""

import subprocess
import sys

import numpy as np
import torch

from models.checkpoints import load_checkpoint
from tests.support.decoders import CPU, TINY, day, pretrain_arguments
from training import pretrain
from training.core.loop import processes, rank
from training.core.step import Stepper
from training.emg.data import EmgData
from training.emg.recipes import plan_stream

NO_RANDOMNESS = dict.fromkeys(["dropout", "unit_dropout", "gain_noise", "offset_noise", "bin_dropout"], 0.0)
NO_RANDOMNESS["cpu_bf16"] = False  # which rounds each process's share of the gradient


def gradient():
    settings = vars(TINY["stream"]) | NO_RANDOMNESS | {"gradient_clip": 0.0}
    plan = plan_stream(EmgData([day(0)], "standard"), settings, 0, CPU)
    stepper = Stepper(plan.job.objective, plan.job.groups, plan.schedule, CPU)
    stepper(0, plan.job.sample(np.random.default_rng(0), 8))
    return torch.cat([weight.grad.flatten() for weight in stepper.weights])


def torchrun(request, *arguments):
    from tests.support.service import free_port

    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    subprocess.run([*command, *map(str, arguments)], cwd=request.config.rootpath, check=True, timeout=200)


def test_two_processes_give_the_gradient_of_one_on_the_joined_batch(tmp_path, request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torchrun(request, "-m", "tests.training.core.test_torchrun", tmp_path / "gradient.pt")
    torch.testing.assert_close(torch.load(tmp_path / "gradient.pt"), gradient(), rtol=1e-4, atol=1e-6)


def test_the_trainer_under_torchrun_writes_the_checkpoint_of_one_process(tmp_path, request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    arguments = [*pretrain_arguments(tmp_path, "stream", 25, **NO_RANDOMNESS), "--device", "cpu"]
    torchrun(request, "-m", "training.pretrain", *arguments)
    pretrain.main([*arguments, "--out", str(tmp_path / "alone")])
    together, alone = (load_checkpoint(tmp_path / name).tensors for name in ("out", "alone"))
    torch.testing.assert_close(together, alone, rtol=1e-2, atol=1e-4)


if __name__ == "__main__":
    with processes(CPU):
        found = gradient()
        if rank() == 0:
            torch.save(found, sys.argv[1])
