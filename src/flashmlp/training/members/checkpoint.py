"""Save the members of a fit to one file as they train, so that it can resume after any interruption."""

import copy
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from flashmlp.errors import FlashMLPError, ModelFileError
from flashmlp.files import PathLike
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.model_file.container import ArrayDict, open_model_file, write_model_file
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.member import Member
from flashmlp.training.members.specs import MemberResult, MemberSpec
from flashmlp.version import __version__

MIN_WRITE_INTERVAL_SECONDS = 1.0
WRITE_INTERVAL_FACTOR = 30  # The interval is at least this multiple of the time that the last write took.


class FitIdentity(NamedTuple):
    digest: str  # Of all that determines the members.
    seed: int
    memory_bytes: int  # The budget, which determines whether a table is streamed.


class Checkpoint:
    """Nothing is written until `begin_fit` has verified that the file belongs to this fit."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.identity: FitIdentity | None = None
        self._states: dict[str, tuple[dict[str, Any], ArrayDict]] = {}
        self._lock, self._next_write_time = threading.Lock(), 0.0
        if self.path.exists():
            self._read_file()
        elif not self.path.parent.is_dir():
            raise FlashMLPError(f"Can't write the checkpoint {path}: the directory {self.path.parent} does not exist.")

    def begin_fit(self, identity: FitIdentity) -> None:
        if self.identity and self.identity.digest != identity.digest:
            raise FlashMLPError(
                f"The checkpoint {self.path} is from other data or settings. Delete it, or choose another path."
            )
        self.identity = identity
        self.write_file()

    def save_member(self, member: Member) -> None:
        self._states[_get_key(member.spec)] = copy.deepcopy(member.encode_state())
        self.write_file(only_if_due=True)

    def restore_member(self, member: Member) -> None:
        if state := self._states.get(_get_key(member.spec)):
            member.restore_state(*copy.deepcopy(state))

    def save_result(self, spec: MemberSpec, result: MemberResult) -> None:
        weights = result.network.parameters.flat.copy()  # Calibration changes the original.
        self._states[_get_key(spec)] = {"loss_curves": result.loss_curves, "is_finished": True}, {"weights": weights}
        self.write_file(only_if_due=True)

    def load_result(self, spec: MemberSpec, dataset: Dataset, thread_count: int) -> MemberResult | None:
        description, arrays = self._states.get(_get_key(spec), ({}, {}))
        if not description.get("is_finished"):
            return None
        network = FittedNetwork.create_zeros(
            spec.candidate.architecture, arrays["weights"].dtype, spec.candidate.device
        )
        network.parameters.flat[:] = arrays["weights"]
        return spec.create_result(network, dataset.x, description["loss_curves"], thread_count)

    def write_file(self, only_if_due: bool = False) -> None:
        with self._lock:
            start_time = time.monotonic()
            if only_if_due and start_time < self._next_write_time:
                return
            states = self._states.copy()
            description = {
                "kind": "checkpoint",
                "release": __version__,
                "identity": self.identity,
                "members": {key: (state, list(arrays)) for key, (state, arrays) in states.items()},
            }
            all_arrays = {
                f"{key}/{name}": array for key, (_, arrays) in states.items() for name, array in arrays.items()
            }
            write_model_file(self.path, description, all_arrays)
            end_time = time.monotonic()
            interval = max(MIN_WRITE_INTERVAL_SECONDS, WRITE_INTERVAL_FACTOR * (end_time - start_time))
            self._next_write_time = end_time + interval

    def _read_file(self) -> None:
        try:
            with open_model_file(self.path) as (description, arrays):
                is_checkpoint = description["kind"] == "checkpoint"
                if is_checkpoint and description.get("release") == __version__:
                    self.identity = FitIdentity(*description["identity"])
                    for key, (state, names) in description["members"].items():
                        self._states[key] = state, {name: arrays[f"{key}/{name}"] for name in names}
        except ModelFileError, FileNotFoundError:
            is_checkpoint = False
        if not is_checkpoint:
            raise FlashMLPError(f"{self.path} exists, and is not a complete checkpoint. Choose another path.")
        if self.identity is None:
            raise FlashMLPError(
                f"The checkpoint {self.path} is from another release than flashmlp {__version__}. "
                "Finish the fit with that release, or choose another path."
            )


def _get_key(spec: MemberSpec) -> str:
    return f"{spec.seed}-{spec.step_count}"
