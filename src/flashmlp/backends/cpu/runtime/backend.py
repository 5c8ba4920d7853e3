"""The CPU back end's entry point."""

from collections.abc import Mapping
from dataclasses import dataclass

from flashmlp.backends.base import MatmulFormat
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.lowering.scheduling import ProgramConfig
from flashmlp.backends.cpu.runtime.predictor import CpuPredictor
from flashmlp.backends.cpu.runtime.trainer import CpuTrainer
from flashmlp.ir.plan import PARAMETERS, Plan
from flashmlp.model.parameters import Parameters


@dataclass(frozen=True)
class CpuBackend:
    machine: Machine

    @property
    def fastest_matmul_format(self) -> MatmulFormat:
        return "bfloat16" if self.machine.has_fast_bf16 else "int16" if self.machine.has_fast_int16 else "native"

    def create_trainer(
        self,
        plan: Plan,
        memory: Mapping[str, Parameters],
        batch_size: int,
        thread_count: int,
        matmul_format: MatmulFormat,
    ) -> CpuTrainer:
        parameters = memory[PARAMETERS]
        itemsize = parameters.dtype.itemsize
        is_supported = self.machine.has_bf16 if matmul_format == "bfloat16" else self.machine.has_fast_int16
        matmul_format = matmul_format if is_supported and itemsize == 4 else "native"
        config = ProgramConfig(plan, parameters.buffers, self.machine, itemsize, batch_size, matmul_format)
        return CpuTrainer(config, memory, thread_count)

    def create_predictor(self, plan: Plan, parameters: Parameters) -> CpuPredictor:
        return CpuPredictor(self.machine, plan, parameters)
