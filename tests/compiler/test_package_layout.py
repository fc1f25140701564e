"""What a package holds, and how its modules read."""

import ast
import dataclasses
import sys

import pytest
import torch

import optgen.optim as optim
from optgen.optim._runtime.core.optimizer import CoreOptimizer
from optgen.optim._runtime.core.placement import unsharded
from optgen.optim._runtime.core.storage import Formats
from tests.compiler.helpers import PLAIN, imported, optgen, spec_file
from tests.support import ROOT, optimizer_class, random_tensors, take_steps


def folders(package):
    paths = (package / "_runtime").iterdir()
    return {path.name for path in paths if path.is_dir()} - {"__pycache__"}


def test_adamws_module_begins_with_its_class_and_is_short():
    text = (ROOT / "generated" / "adamw.py").read_text()
    definitions = (ast.ClassDef, ast.FunctionDef)
    first = next(x for x in ast.parse(text).body if isinstance(x, definitions))
    assert first.name == "AdamW" and len(text.splitlines()) <= 300


@pytest.mark.parametrize("cls", optim.OPTIMIZERS.values())
def test_a_docstring_explains_each_argument(cls):
    code = cls.__init__.__code__
    for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]:
        explanation = cls.__doc__.partition(f"\n        {name}: ")[2]
        assert explanation and not explanation.startswith("default "), name


ALWAYS = {"core", "stages", "low_memory", "sharded", "extras"}


@pytest.mark.parametrize(
    "name, only, more",
    [
        ("Lion", "single", {"in_place"}),
        ("Lion", "fused", {"fused"}),
        ("Lion", "native", {"native", "native_c", "native_triton"}),
        ("Lamb", "foreach", {"in_place", "tensor_ops"}),
    ],
)
def test_a_package_gets_only_the_runtime_that_it_uses(name, only, more, out):
    assert optgen("generate", name, "--only", only, "--out", out) == 0
    assert folders(out) == ALWAYS | more
    assert not list(out.rglob("sparse.py"))
    ours, theirs = (random_tensors([(3, 4), (5,)]) for _ in range(2))
    take_steps(imported(out).get(name)(ours), range(2))
    take_steps(optim.get(name)(theirs, implementation=only), range(2))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.wide
def test_the_runtime_follows_the_modules_that_come_and_go(out, tmp_path):
    spec = spec_file(tmp_path, PLAIN)
    assert optgen("generate", "lamb", "--only", "fused", "--out", out) == 0
    (out / "lamb.py").rename(out / "renamed.py")
    assert optgen("generate", spec, "--only", "single", "--out", out) == 0
    assert folders(out) == ALWAYS | {"fused", "tensor_ops", "in_place"}
    take_steps(imported(out).Lamb(random_tensors([(3,)])), range(1))
    (out / "renamed.py").unlink()
    assert optgen("generate", spec, "--only", "single", "--out", out) == 0
    assert folders(out) == ALWAYS | {"in_place"} and not list(out.rglob("lamb*.py"))
    assert optgen("generate", spec, "--single-file", "--out", out) == 0
    left = {path.name for path in out.iterdir()} - {"__pycache__"}
    assert left == {"__init__.py", "trial.py"}


def test_built_classes_and_the_catalogue_share_one_runtime():
    (base,) = optim.AdamW.__bases__
    assert issubclass(optimizer_class("AdamW"), base)


def test_the_core_steps_with_no_extra_attached():
    class Bare(CoreOptimizer):
        rule = dataclasses.replace(
            optim.AdamW.rule, formats=Formats(), placement=unsharded
        )

    ours, theirs = (random_tensors([(3, 4), (5,)]) for _ in range(2))
    reference = torch.optim.AdamW(theirs, foreach=True)
    bare = Bare(ours, **reference.defaults)
    for each in (bare, reference):
        take_steps(each, range(2))
        each.load_state_dict(each.state_dict())
        take_steps(each, range(2, 4))
    torch.testing.assert_close(ours, theirs)


def test_a_foreach_step_of_adamw_is_a_short_chain_of_calls():
    adamw = optim.AdamW(random_tensors([(3, 4), (5,)]), foreach=True)
    take_steps(adamw, range(2))
    chains, files = [], set()

    def record(frame, event, _):
        if event == "call" and "generated" in frame.f_code.co_filename:
            files.add(frame.f_code.co_filename)
            if frame.f_code.co_name == "_adamw_foreach":
                while frame := frame.f_back:
                    if "generated" in frame.f_code.co_filename:
                        chains.append(frame.f_code.co_qualname)

    sys.setprofile(record)
    try:
        adamw.step()
    finally:
        sys.setprofile(None)
    assert chains[::-1] == [
        "hooked_when_needed.<locals>.call",  # In place of torch's own wrapper.
        "CoreOptimizer.step",
        "outside_dynamo.<locals>.call",
        "CoreOptimizer.__step",
        "Engine.step",
        "Engine._run",
        "InPlace.run",
    ]
    unneeded = ("collectives", "adapters", "sharded", "stages", "tensor_ops", "extras")
    assert not [file for file in files if any(word in file for word in unneeded)]
