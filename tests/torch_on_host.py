"""An engine that runs the GPU trainer on PyTorch's CPU tensors, so that it is tested without a GPU."""

from contextlib import nullcontext
from functools import partial

import torch

from flashmlp.backends.arrays import ArrayNamespace, interpret_plan
from flashmlp.ir.plan import PARAMETERS
from flashmlp.symbolic.array_primitives import create_array_primitives


class InterpreterEngine:
    def __init__(self, plan, spaces, member_count, batch_size, uses_bf16):
        parameters = spaces[PARAMETERS]
        flat, dtype = parameters.flat, getattr(torch, parameters.dtype.name)
        self.memory = torch.zeros((member_count, len(spaces) * len(flat)), dtype=dtype, device="cpu")

        def create_view(offset, matrix):
            strides = self.memory.shape[1], matrix.strides[0] // flat.itemsize, 1
            offset += (matrix.ctypes.data - flat.ctypes.data) // flat.itemsize
            return self.memory.as_strided((member_count, *matrix.shape), strides, offset)

        views = {
            space: {name: create_view(index * len(flat), matrix) for name, matrix in parameters.items()}
            for index, space in enumerate(spaces)
        }
        primitives = create_array_primitives(torch, partial(torch.tensor, dtype=dtype), torch.erf)
        namespace = ArrayNamespace(torch, dtype, primitives, partial(torch.Tensor.index_put_, accumulate=True))
        self.run_steps = partial(interpret_plan, namespace, plan, views, batch_size)
        self.use_stream = nullcontext
