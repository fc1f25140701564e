"""The fused implementation: each stage is a graph for `torch.compile`."""
