"""The recorded graph notices each fault that it is there to notice."""

import pytest
import torch

from tests.devices.recorded_graph import GraphError, RecordedGraph


def test_only_a_replay_changes_anything_and_it_keeps_its_numbers():
    x, factor = torch.ones(3), 2
    with RecordedGraph().capture() as graph:
        made = x * factor
        x[1:] += made[1:]
    assert x.tolist() == [1, 1, 1] and made.isnan().all()
    graph.replay()
    graph.replay()
    assert x.tolist() == [1, 9, 9]


@pytest.mark.parametrize("free", [list.clear, lambda xs: xs[0].resize_(1000)])
def test_freed_memory(free):
    scratch = [torch.ones(3)]
    with RecordedGraph().capture() as graph:
        scratch[0].mul_(2)
    free(scratch)
    with pytest.raises(GraphError, match="freed"):
        graph.replay()


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda x: x.sum().item(), "reads the device"),
        (lambda x: x.tolist(), "reads the device"),
        (lambda x: bool(x[0]), "reads the device"),
        (lambda x: x * torch.tensor([1, 2, 3]), "copies from the host"),
        (lambda x: x[[0, 2]], "copies from the host"),
    ],
)
def test_traffic_with_the_host(fault, message):
    x = torch.ones(3)
    with pytest.raises(GraphError, match=message), RecordedGraph().capture():
        fault(x)
