"""Faults for a training process to bring on itself. Pass them to `Launched` with `partial`."""

import ctypes
import itertools
import math
import os
import resource
import signal
import sys
import threading
import time

import torch

from mamba2_megatron import errors
from mamba2_megatron.training import start
from mamba2_megatron.training.libraries import import_deepspeed
from mamba2_megatron.training.step import TrainStep


def _after_backward(calls, action):
    """`calls` count this process's steps from 1."""
    original, counter = TrainStep.forward_backward, itertools.count(1)

    def forward_backward(self, *batch):
        loss = original(self, *batch)
        if next(counter) in calls:
            action(self, loss)
        return loss

    TrainStep.forward_backward = forward_backward


def poison_gradient(calls, value=float("nan")):
    def poison(step, _):
        gradient = step.parameters["embedding.weight"].grad
        (gradient.to_local() if hasattr(gradient, "to_local") else gradient)[0, 0] = value

    _after_backward(calls, poison)


def wreck_weights(calls):
    """A bad update: the loss of the next step spikes."""
    _after_backward(calls, lambda step, _: step.parameters["norm_f.weight"].detach().mul_(-20))


def scale_zero_losses(factors):
    """Under ZeRO 2, multiply the loss of some steps, each of one micro-batch."""
    import_deepspeed(torch.device("cpu"))
    from mamba2_megatron.training.zero.staged import StagedModel

    original, counter = StagedModel.forward, itertools.count(1)

    def forward(*args):
        return original(*args) * (factors.get(next(counter), 1) if torch.is_grad_enabled() else 1)

    StagedModel.forward = forward


def uninstall(package):
    sys.modules[package] = None


def send_signal(call, number, delay=0.0):
    def send(*_):
        timer = threading.Timer(delay, os.kill, (os.getpid(), number))
        timer.start()
        if not delay:
            timer.join()

    _after_backward({call}, send)


def kill_inside_save(operation):
    """SIGKILL just before the checkpoint thread's n-th operation on a file."""
    counter = itertools.count(1)

    def hook(event, _):
        saving = threading.current_thread().name.startswith("checkpoint")
        on_file = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if on_file and saving and next(counter) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def stall(call, holding_the_gil=False):
    def stalled_here(*_):
        (ctypes.PyDLL(None).sleep if holding_the_gil else time.sleep)(600)

    _after_backward({call}, stalled_here)


def crash(call):
    _after_backward({call}, lambda *_: 1 / 0)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def set_environment(**values):
    os.environ.update(values)


def several(*faults):
    for fault in faults:
        fault()


def fail_on_file(event, part_of_name, number, times=math.inf):
    """The audit event `event` raises the error `number` for such files, the first so many times."""
    counter = itertools.count(1)
    errors.RETRY_WAITS = (0, 0)

    def hook(name, arguments):
        if name == event and part_of_name in str(arguments[0]) and next(counter) <= times:
            raise OSError(number, os.strerror(number), str(arguments[0]))

    sys.addaudithook(hook)


def after_step(call, action, *arguments):
    _after_backward({call}, lambda *_: action(*arguments))


def limit_open_files(soft, hard=None):
    _, present = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or present))


def obey_permissions():
    """Root does not, until it gives up its capabilities."""
    version_3_of_this_thread = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(version_3_of_this_thread, (ctypes.c_uint32 * 6)()) == 0


def fail_kernel_check():
    def check(*_):
        raise errors.UserError("The Triton kernel for ssd is wrong on this machine.")

    start._check_kernels = check
