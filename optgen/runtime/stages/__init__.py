"""A step as passes over the elements, which fused and native run as kernels."""
