"""Step time and memory, for `optgen bench` and the benchmarks."""
