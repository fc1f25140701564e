"""Copy a distributed checkpoint with the first release's int8 states into today's form."""

import argparse
import shutil
import warnings
from pathlib import Path
from typing import Any

from optgen.errors import OptgenError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", type=Path, help="the checkpoint's folder, which is only read"
    )
    parser.add_argument("new", type=Path, help="a folder that does not exist yet")


def run(options: argparse.Namespace) -> int:
    # These take seconds to import, which no other command should wait for.
    import torch
    import torch.distributed.checkpoint as dcp

    old, new = options.old, options.new
    if not (old / ".metadata").is_file():
        raise OptgenError(f"{old} is not a folder of torch.distributed.checkpoint")
    if new.exists():
        raise OptgenError(f"{new} exists already")
    found: Any = dcp.FileSystemReader(old).read_metadata().state_dict_metadata
    items = {
        key: (
            torch.empty(x.size, dtype=x.properties.dtype)
            if hasattr(x, "size")
            else None
        )
        for key, x in found.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(items, checkpoint_id=old, no_dist=True)
        changes = _in_both_forms(items)
        if not changes:
            raise OptgenError(f"{old} has no int8 state in the older form")
        shutil.copytree(
            old, new, ignore=shutil.ignore_patterns(".metadata", "*.distcp")
        )
        dcp.save(items | changes, checkpoint_id=new, no_dist=True)
    print(f"{new}: {len(changes) // 2} states converted")
    return 0


def _in_both_forms(items: dict[str, Any]) -> dict[str, Any]:
    """Codes and values, as only the loading optimizer knows which states stay int8."""
    import torch

    from optgen.optim._runtime.low_memory.formats import PACKED
    from optgen.optim._runtime.low_memory.quantization import dequantize
    from optgen.optim._runtime.low_memory.storages import scale_key

    changes: dict[str, Any] = {}
    for key, codes in items.items():
        if getattr(codes, "dtype", None) is torch.int8 and scale_key(key) in items:
            values = dequantize(codes.flatten(), items[scale_key(key)])
            changes |= {key: values.view(codes.shape), f"{key}.{PACKED}": codes}
    return changes
