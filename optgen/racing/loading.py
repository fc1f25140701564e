"""Finds the task that `--task` names, and tries it before any time is spent on it."""

import dataclasses
import math
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from optgen.errors import OptgenError, suggestion
from optgen.racing.digits import digits
from optgen.racing.task import Task
from optgen.racing.text import text

BUILT_IN = {"text": text, "digits": digits}


def load_task(target: str) -> Task:
    file, _, function = target.rpartition(":")
    if target not in BUILT_IN and not (file and function.isidentifier()):
        raise OptgenError(
            f"--task takes {', '.join(BUILT_IN)} or FILE.py:FUNCTION, not {target!r}"
            f"{suggestion(target, BUILT_IN)}"
        )
    try:
        task = (BUILT_IN.get(target) or _function(Path(file), function))()
        if not isinstance(task, Task):
            raise OptgenError(
                f"{target} must return an optgen.racing.Task, not a {type(task).__name__}"
            )
        _try_out(task, target)
    except OptgenError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(Path(file))]
        place = f"{file}:{lines[-1]}" if lines else target
        raise OptgenError(f"{place}: {type(error).__name__}: {error}") from None
    return dataclasses.replace(task, description=task.description or target)


def _function(path: Path, name: str) -> Callable[[], object]:
    if not path.is_file():
        raise OptgenError(f"there is no file {path}")
    # It stays, as the task may import its neighbours at any time.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    names = runpy.run_path(str(path))
    if not callable(function := names.get(name)):
        raise OptgenError(f"{path} has no function `{name}`{suggestion(name, names)}")
    return function


def _try_out(task: Task, target: str) -> None:
    model, second = task.model(), task.model()
    if not isinstance(model, nn.Module):
        raise OptgenError(
            f"{target}: `model` must make a torch.nn.Module, not a {type(model).__name__}"
        )
    loss = task.loss(model, next(task.endless_batches()))
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise OptgenError(
            f"{target}: `loss` must give a tensor of one number, which has a gradient"
        )
    if {p for p in model.parameters() if p.requires_grad} & set(second.parameters()):
        raise OptgenError(
            f"{target}: `model` must make new parameters each time, or a run would go on "
            "from the last"
        )
    loss.backward()
    if not math.isfinite(loss.item() + task.held_out_loss(model)):
        raise OptgenError(f"{target}: the loss is not finite before any training")
