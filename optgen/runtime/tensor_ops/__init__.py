"""What a spec needs beyond elementwise equations: reductions, small states, matrices."""
