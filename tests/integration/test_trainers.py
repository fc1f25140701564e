"""The examples, each run in a process of its own."""

import contextlib
import re
import runpy
import sys

import pytest
import torch

from tests.integration.forking import forking_context
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
FIRST_CHECKPOINTS = {
    "transformers": ("checkpoint-4", "optimizer.pt"),
    "accelerate": ("epoch-1", "optimizer.bin"),
    "lightning": ("epoch=0.ckpt", ""),
}


def _as_script(script, arguments, log):
    """Runs it, and tells how many steps its optimizer took."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.set_num_threads(1)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [script, *map(str, arguments)]
    with open(log, "w") as out, contextlib.redirect_stdout(out):
        register_optimizer_step_post_hook(lambda *_: print("<step>"))
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")


@pytest.fixture
def run(tmp_path):
    context = forking_context()

    def output_of(script, *arguments):
        log = tmp_path / "log"
        process = context.Process(target=_as_script, args=(script, arguments, log))
        process.start()
        process.join(600)
        process.kill()
        assert process.exitcode == 0
        return log.read_text()

    return output_of


@pytest.mark.parametrize("optimizer", ["adamw", "Muon", "AdamWScheduleFree"])
@pytest.mark.parametrize("trainer", FIRST_CHECKPOINTS)
@pytest.mark.one_in(2)
def test_a_resumed_run_ends_where_an_unbroken_one_does(
    run, trainer, optimizer, tmp_path
):
    script, options = f"with_{trainer}.py", ("--optimizer", optimizer)
    checkpoint, file = FIRST_CHECKPOINTS[trainer]
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    whole = run(script, unbroken, *options)
    half = run(script, resumed, *options, "--resume", unbroken / checkpoint)
    assert whole.count("<step>") == 2 * half.count("<step>") > 0
    ends = [torch.load(folder / "final.pt") for folder in (unbroken, resumed)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)

    saved = torch.load(unbroken / checkpoint / file, weights_only=True)
    groups = saved.get("optimizer_states", [saved])[0]["param_groups"]
    assert all(0 < group["lr"] < group["initial_lr"] for group in groups)
    if optimizer == "AdamWScheduleFree":
        assert groups[0]["train_mode"] is False


@pytest.mark.wide
def test_distilgpt2_follows_the_loss_curve_of_torchs_adamw(run):
    output = run("finetune_distilgpt2.py", "--steps", 4, "--batch-size", 1)
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    theirs, ours = ([float(x) for x in column] for column in zip(*rows, strict=True))
    assert len(ours) == 4
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert output.count("s in the optimizer") == 2
