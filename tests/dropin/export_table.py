"""Saves torch's table of optimizer tests. Importing it freezes `torch.backends`' flags,
so this runs in a process of its own."""

import sys

import torch

if __name__ == "__main__":
    from torch.testing._internal.common_optimizers import optim_db

    table = {}
    for info in optim_db:
        errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        table[info.name] = {
            "settings": [each.kwargs for each in info.optim_inputs_func(device="cpu")],
            "errors": [
                (
                    each.optimizer_error_input.params,
                    each.optimizer_error_input.kwargs,
                    each.error_on.name == "STEP_ERROR",
                    each.error_type,
                    each.error_regex,
                )
                for each in errors
            ],
        }
    torch.save(table, sys.argv[1])
