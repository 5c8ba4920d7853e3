"""Members that take their steps together, as on a GPU, on a fake back end that needs no PyTorch."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np
import pytest

from flashmlp import Dense
from flashmlp.backends import get_backend
from flashmlp.ensembles.executors import GpuMemberExecutor, ThreadMemberExecutor
from flashmlp.model.architecture import Architecture
from flashmlp.training import optimizer
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.members import member
from flashmlp.training.members.specs import ROUND_COUNT, Candidate, MemberSpec
from flashmlp.training.progress import ignore_progress

X = np.random.default_rng(0).normal(size=(128, 3)).astype(np.float32)
DATASET = Dataset(X, X[:, :1] * X[:, 1:2])
CANDIDATE = Candidate(
    Architecture.build(3, [Dense(4)], "squared_error", 1),
    OptimizerConfig("adam", learning_rate=0.01, batch_size=16, beta_1=0.9, beta_2=0.99),
    epoch_count=8,
    device="numpy",
)
SPECS = [MemberSpec(CANDIDATE, np.arange(96, dtype=np.int32), np.arange(96, 128), seed) for seed in range(3)]


@dataclass
class FakeMembersTrainer:
    trainers: list
    uses_bf16: bool
    bf16_by_run: list

    def load_data(self, data):
        for trainer in self.trainers:
            trainer.load_data(data)

    def run_members(self, steps):
        self.bf16_by_run.append(self.uses_bf16)
        return np.array([trainer.run_steps(sequence) for trainer, sequence in zip(self.trainers, steps, strict=True)])

    def fetch_parameters(self):
        for trainer in self.trainers:
            trainer.fetch_parameters()


@dataclass
class FakeBatchingBackend:
    """Records the requested precision, but computes in float32."""

    bf16_by_run: list = field(default_factory=list)

    def create_members_trainer(self, plan, memories, batch_size, matmul_format):
        trainers = [get_backend("numpy").create_trainer(plan, memory, batch_size, 1, "native") for memory in memories]
        return FakeMembersTrainer(trainers, matmul_format != "native", self.bf16_by_run)


@pytest.mark.parametrize(
    ("loss_threshold", "sensitive_probe_number", "bf16_round_count"),
    [(0.0, None, ROUND_COUNT), (0.0, 2 * len(SPECS) + 2, 3), (1e9, None, 1), (-math.inf, 1, ROUND_COUNT)],
    ids=["never sensitive", "one member sensitive in round 3", "loss below the threshold", "bfloat16 requested"],
)
def test_group_falls_back_to_float32_when_any_member_does(
    monkeypatch, loss_threshold, sensitive_probe_number, bf16_round_count
):
    expected = ThreadMemberExecutor(DATASET, 1).train_members(SPECS, math.inf, ignore_progress)
    probe_numbers, backend = itertools.count(1), FakeBatchingBackend()
    monkeypatch.setattr(member, "compute_low_precision_threshold", lambda *arguments, **options: loss_threshold)
    monkeypatch.setattr(optimizer, "PROBE_INTERVAL_ROWS", 1)
    monkeypatch.setattr(type(get_backend("numpy")), "fastest_matmul_format", "bfloat16")
    monkeypatch.setattr(
        optimizer, "is_sensitive_to_bf16", lambda network, dataset: next(probe_numbers) == sensitive_probe_number
    )
    results = GpuMemberExecutor(backend, DATASET, 1).train_members(SPECS, math.inf, ignore_progress)
    assert backend.bf16_by_run == [True] * bf16_round_count + [False] * (ROUND_COUNT - bf16_round_count)
    # Replacing the trainer keeps the weights and the optimizer's state.
    for result, expected_result in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.predictions, expected_result.predictions)
