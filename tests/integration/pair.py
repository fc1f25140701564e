"""Two gloo processes that stay up, and run the functions that tests hand them."""

import datetime
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests.integration.forking import forking_context

RANKS = 2
SECONDS_FOR_A_CALL = 180
SECONDS_AFTER_A_FAILURE = 5


def _serve(rank, ranks, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, ranks),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=SECONDS_FOR_A_CALL),
    )
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            function(*arguments)
            connection.send("")
        except (Exception, pytest.fail.Exception):
            connection.send(traceback.format_exc())


class Pair:
    def __init__(self, ranks=RANKS):
        self.ranks = ranks
        self.processes, self.connections, self.folder = [], [], None

    def _start(self):
        # Two ranks start afresh, so that they differ in hash seed as a job's do.
        afresh = self.ranks == RANKS or sys.platform != "linux"
        context = multiprocessing.get_context("spawn") if afresh else forking_context()
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            arguments = rank, self.ranks, f"{self.folder.name}/store", theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.folder:
            self.folder.cleanup()
        self.processes, self.connections, self.folder = [], [], None

    def _failures(self):
        """Each rank's traceback, which is empty where all went well."""
        waiting, found = set(self.connections), {}
        deadline = time.monotonic() + SECONDS_FOR_A_CALL
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            for connection in ready:
                waiting.remove(connection)
                try:
                    found[connection] = connection.recv()
                except (EOFError, OSError):
                    found[connection] = "it died"
            if any(found.values()):
                deadline = time.monotonic() + SECONDS_AFTER_A_FAILURE
        return [found.get(each, "it did not answer") for each in self.connections]

    def __call__(self, function, *arguments):
        """Fails the test unless `function(*arguments)` returns on every rank."""
        if not self.processes:
            self._start()
        for connection in self.connections:
            connection.send((function, arguments))
        failures = self._failures()
        if any(failures):
            places = {tuple(re.findall(r'File ".*", line \d+', x)) for x in failures}
            if len(places) > 1 or () in places:
                self.stop()  # The ranks are no longer at the same collective.
            told = (
                f"rank {rank}: {text}" for rank, text in enumerate(failures) if text
            )
            pytest.fail("\n".join(told), pytrace=False)
