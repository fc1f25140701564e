"""The default AdamW step on DTensors, against plain tensors of the shards' sizes.

    python -m benchmarks.sharded [--model resnet50] [--rounds 15]

Two gloo processes shard each parameter by rows, as `fully_shard` does. The step needs no
collective, so the ranks are timed one after the other, and do not compete for memory.
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from optgen import optim
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters

RANKS = 2
TARGET = 1.2


def sharded_parameters(shapes, mesh):
    def shard(tensor):
        part = distribute_tensor(tensor.detach(), mesh, [Shard(0)], src_data_rank=None)
        return part.clone()

    params = []
    for whole in parameters(shapes):
        params.append(torch.nn.Parameter(shard(whole)))
        params[-1].grad = shard(whole.grad)
    return params


def measure(rank, store, args):
    torch.set_num_threads(args.threads)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS
    )
    sharded = sharded_parameters(MODELS[args.model], init_device_mesh("cpu", (RANKS,)))
    plain = parameters([p.to_local().shape for p in sharded])
    steps = {"plain": optim.AdamW(plain).step, "sharded": optim.AdamW(sharded).step}
    for turn in range(RANKS):
        dist.barrier()
        if turn == rank:
            times = alternate(steps, args.rounds)
            print(
                f"{args.model}, rank {rank}: plain {times['plain'] * 1e3:.2f} ms, "
                f"DTensors {times['sharded'] * 1e3:.2f} ms, "
                f"ratio {times['sharded'] / times['plain']:.3f} (target {TARGET})",
                flush=True,
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", parser.parse_args()
        torch.multiprocessing.spawn(measure, arguments, RANKS)
