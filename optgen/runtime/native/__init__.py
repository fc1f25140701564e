"""The native implementation: generated C on the CPU, generated Triton on CUDA."""
