import copy
import functools

import pytest
import torch
from torch import nn

from optgen import eye, optim, optimizer, shape
from optgen.checking.feeding import made_up_inputs
from tests.models.networks import (
    convolutional,
    image_loss,
    language_loss,
    names_where,
    transformer,
)

MATRIX_METHODS = (
    """AdaMuon APOLLO BlockedShampoo FlatMuon GaLore KLSOAP Kron Muon MuonAdamW
NorMuon Scion Shampoo SOAP""".split()
)
HIDDEN = {"0.weight", "4.weight", "6.weight"}


def for_the_method(created):
    if isinstance(created, optim.Combined):
        return names_where(next(iter(created.optimizers.values())))
    return names_where(created) - names_where(created, use_muon=False)


def train(model, created, loss_of, steps=3):
    getattr(created, "train", lambda: None)()
    for _ in range(steps):
        created.zero_grad()
        (loss := loss_of(model)).backward()
        has_inputs = getattr(getattr(created, "rule", None), "inputs", None)
        created.step(**made_up_inputs(created) if has_inputs else {})
    return loss.item()


@pytest.mark.parametrize("title", sorted(optim.OPTIMIZERS.keys() - {"SparseAdam"}))
def test_every_class_takes_a_convolutional_network(title):
    model = convolutional()
    created = optim.create(model, title.lower(), lr=1e-3, implementation="foreach")
    everything = {name for name, _ in model.named_parameters()}
    assert names_where(created) == everything
    assert for_the_method(created) == (
        HIDDEN if title in MATRIX_METHODS else everything
    )
    before = model[0].weight.clone()
    train(model, created, image_loss, steps=7)
    assert all(p.isfinite().all() for p in model.parameters())
    assert not torch.equal(model[0].weight, before)


def test_it_steps_as_the_same_written_by_hand():
    ours = convolutional()
    theirs = copy.deepcopy(ours)
    created = optim.create(
        ours,
        "muon",
        0.02,
        0.3,
        momentum=0.5,
        maximize=True,
        fallback_options={"lr": 0.1},
    )
    named = dict(theirs.named_parameters())
    muon = optim.FlatMuon([named.pop(x) for x in HIDDEN], 0.02, 0.3, 0.5, maximize=True)
    head = {"params": [named.pop("8.weight")], "weight_decay": 0.3}
    rest = {"params": list(named.values()), "weight_decay": 0.0}
    adamw = optim.AdamW([head, rest], 0.1, maximize=True)
    train(ours, created, image_loss)
    train(theirs, optim.Combined(muon, adamw), image_loss)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "Mixtral"])
@pytest.mark.parametrize("method", ["muon", "MuonAdamW"])
def test_a_language_model(kind, method):
    model = transformer(kind).eval()
    created = optim.create(model, method, lr=3e-3, weight_decay=0.1)
    in_blocks = {
        name: p
        for name, p in model.named_parameters()
        if p.ndim > 1 and (".h." in name or ".layers." in name)
    }
    assert for_the_method(created) == in_blocks.keys()
    experts = {name for name, p in in_blocks.items() if p.ndim == 3}
    assert names_where(created, batch_dims=1) == experts
    assert bool(experts) == (kind == "Mixtral")
    assert isinstance(created, optim.MuonAdamW) == (method == "MuonAdamW")
    assert language_loss(model).item() > train(model, created, language_loss) + 0.01
    told = str(created.summary()).split("group ")
    (embedding,) = (x for x in told if "wte.weight" in x or "embed_tokens.weight" in x)
    assert ": AdamW" in embedding or "use_muon=False" in embedding


def test_a_model_with_no_output_embeddings():
    bare = for_the_method(optim.create(transformer("Llama", "Model"), "muon"))
    assert "layers.1.mlp.down_proj.weight" in bare
    classifier = optim.create(transformer("Llama", "ForSequenceClassification"), "muon")
    assert "score.weight" in names_where(classifier, algorithm="AdamW")


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters():
    import peft

    targets = ["q_proj", "embed_tokens", "lm_head"]
    model = peft.get_peft_model(
        transformer("Llama"), peft.LoraConfig(target_modules=targets)
    )
    created = optim.create(model, "muon", lr=1e-2)
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    assert names_where(created) == trained
    assert for_the_method(created) == {name for name in trained if "q_proj" in name}
    assert language_loss(model).item() > train(model, created, language_loss)

    model = peft.get_peft_model(
        convolutional(), peft.LoraConfig(target_modules=["6", "8"])
    )
    assert {x.split(".")[2] for x in for_the_method(optim.create(model, "muon"))} == {
        "6"
    }


def test_tables_that_are_bare_parameters_are_embeddings():
    model = convolutional()
    for name, sizes in {
        "pos_embed": (1, 9, 8),
        "cls": (1, 1, 8),
        "mix": (8, 8),
    }.items():
        model.register_parameter(name, nn.Parameter(torch.ones(sizes)))
    assert for_the_method(optim.create(model, "soap")) == HIDDEN | {"mix"}


@pytest.mark.parametrize("fallback", [None, "sgd"])
def test_a_thin_hidden_matrix_gets_muon(fallback):
    model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 3))
    created = optim.create(model, "MuonAdamW", fallback=fallback)
    train(model, created, lambda m: m(torch.ones(8)).sum(), 1)
    assert "momentum_buffer" in created.state[model[0].weight]


@pytest.mark.parametrize("method", ["NorMuon", "AdaMuon"])
@pytest.mark.parametrize(("more", "decay"), [({}, 0.1), ({"adamw_wd": 0.2}, 0.2)])
def test_a_class_with_its_own_adamw_decays_the_head_but_no_vector(method, more, decay):
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm((2, 8)), nn.Linear(8, 3))
    expected = copy.deepcopy(model).requires_grad_(False)
    expected[0].weight *= 1 - 0.1
    expected[2].weight *= 1 - decay
    created = optim.create(model, method, 1.0, 0.1, adamw_lr=1.0, **more)
    train(model, created, lambda m: 0 * m(torch.ones(2, 8)).sum(), 1)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_exclude_include_and_fallback():
    model = convolutional()
    lion = functools.partial(optim.Lion, lr=0.5)
    created = optim.create(
        model, "soap", 0.1, exclude="0", include="8.weight", fallback=lion
    )
    assert names_where(created, algorithm="SOAP", lr=0.1) == HIDDEN - {"0.weight"} | {
        "8.weight"
    }
    assert "0.weight" in names_where(created, algorithm="Lion", lr=0.5)
    assert isinstance(optim.create(model, "soap", fallback=False), optim.SOAP)
    twice = optim.create(model, "adamw", exclude="8", fallback_options={"eps": 1.0})
    assert names_where(twice, algorithm="fallback", eps=1.0) == {"8.weight", "8.bias"}
    assert "8.bias" in names_where(
        optim.create(model, "muonadamw", fallback="sgd"), algorithm="SGD"
    )


@pytest.mark.filterwarnings("ignore:state_dtype puts")
def test_each_class_gets_the_keys_that_are_its_own():
    dtypes = {"momentum_buffer": "bfloat16", "exp_avg": "float16"}
    overrides = {"weight": {"momentum": 0.5, "lr": 0.25}}
    created = optim.create(
        convolutional(), "muon", state_dtype=dtypes, overrides=overrides
    )
    muon, adamw = (x.param_groups for x in created.optimizers.values())
    assert muon[0]["state_dtype"] == {"momentum_buffer": torch.bfloat16}
    assert adamw[0]["state_dtype"] == {"exp_avg": torch.float16}
    assert names_where(created, momentum=0.5) == HIDDEN
    assert names_where(created, lr=0.25) == HIDDEN | {"1.weight", "8.weight"}


@optimizer
def Whitened(p, g, t, *, lr=0.1):
    rows, _ = shape(p)
    p = p - lr * (g @ g.T + eye(rows)) @ g


@pytest.mark.parametrize("method", [Whitened, torch.optim.Muon])
def test_a_class_of_matrices_alone_leaves_the_kernels_to_the_fallback(method):
    model = convolutional()
    created = optim.create(model, method)
    assert for_the_method(created) == {"6.weight"}
    assert image_loss(model).item() > train(model, created, image_loss)


def test_sparse_embeddings_go_to_a_sparse_method():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2))
    created = optim.create(model, "sparse_adam", lr=0.1, weight_decay=0)
    assert for_the_method(created) == {"0.weight"}
    losses = [
        train(model, created, lambda m: m(torch.arange(3)).sum(), 1) for _ in "ab"
    ]
    assert losses[1] < losses[0]


def test_bad_input_is_named():
    model = convolutional()
    with pytest.raises(ValueError, match="no optimizer is called 'moun'"):
        optim.create(model, "moun")
    with pytest.raises(ValueError, match="momentum should be"):
        optim.create(model, "muon", momentum=-1)
    with pytest.raises(TypeError, match="weight_decay"):
        optim.create(model, "rprop", weight_decay=0.1)
    with pytest.raises(ValueError, match="state_dtype names 'moment'"):
        optim.create(model, "muon", state_dtype={"moment": "int8"})
    with pytest.raises(ValueError, match="needs a fallback"):
        optim.create(model, "soap", exclude="8", fallback=False)
    with pytest.warns(UserWarning, match="no parameter of this model is for Muon"):
        assert isinstance(optim.create(nn.Linear(2, 2), "muon"), optim.AdamW)


def sharded_equals_whole(method):
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp import fully_shard

    from tests.integration.support import mesh

    whole = convolutional().double()
    sharded = copy.deepcopy(whole)
    for module in (sharded[0], sharded[6], sharded):
        fully_shard(module, mesh=mesh())
    for model in (whole, sharded):
        created = optim.create(model, method, lr=0.01)
        assert for_the_method(created) == HIDDEN
        train(model, created, image_loss, 2)
        saved = state_dict.get_optimizer_state_dict(model, created)
        created = optim.create(model, method, lr=0.01)
        state_dict.set_optimizer_state_dict(model, created, saved)
        train(model, created, image_loss, 1)
    found = [p.full_tensor() for p in sharded.parameters()]
    torch.testing.assert_close(found, list(whole.parameters()))


@pytest.mark.parametrize("method", ["muon", "MuonAdamW"])
def test_fsdp2(pair, method):
    pair(sharded_equals_whole, method)
