"""Processes for tests, forked from one server that has done their slow imports already."""

import contextlib
import multiprocessing
from multiprocessing import forkserver
from pathlib import Path


def start(target, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with contextlib.chdir(Path(__file__).parents[1]):  # where the server finds that module
        forkserver.ensure_running()
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process
