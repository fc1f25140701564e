"""Native for a spec with matrix products, which on the CPU are C's too."""

import torch

from ..core.batch import Batch
from ..core.job import Job
from ..core.scalars import possible
from ..core.terms import Steps
from ..native_c.kernels import CKernels
from ..native_c.products import CProducts, c_products
from .implementation import Native

_WORTH_A_BUILD = 128 * 128
"""Elements of a parameter. Few smaller ones have a product that the C would take."""


class NativeWithProducts(Native):
    def __init__(self, c: str, c_driver: str, triton: str, c_product: str) -> None:
        super().__init__(c, c_driver, triton)
        self._c_product = c_product

    def _products_for(self, batch: Batch) -> CProducts | None:
        wanted = (
            isinstance(batch.memo(self._kernels_for), CKernels)
            and batch.dtype is torch.float32
            and len(batch.facts.shape) > 1
            and batch.facts.shape.numel() >= _WORTH_A_BUILD
        )
        return c_products(self._c_product) if wanted else None

    def _products(self, job: Job) -> CProducts | None:
        multiplies = possible(job.scalars.uses_matrices)
        return job.batch.memo(self._products_for) if multiplies else None

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._products(job)

    def run(self, job: Job) -> Steps | None:
        launch = job.batch.memo(self._kernels_for).launch
        steps: Steps = job.rule.stages.run_with(launch, job, self._products(job))
        return steps
