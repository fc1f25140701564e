"""Processes that start with the slow imports done."""

import multiprocessing

SLOW_IMPORTS = [
    "tests.integration.support",
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "lightning",
    "optgen.optim",
]


def forking_context():
    """Forks each process from one that has imported the libraries and done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    return context
