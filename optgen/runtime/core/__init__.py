"""torch's optimizer contract, and the planning of a step. It imports no other folder."""
