"""The layout properties that native code relies on."""

from ctypes import sizeof

import pytest

from flashmlp.backends.cpu.codegen.structs import (
    ArrayDescriptor,
    Job,
    Mailbox,
    Step,
    TaskQueue,
    get_descriptor_offset,
    get_job_type,
)
from flashmlp.model.parameters import CACHE_LINE_BYTES


def test_a_job_can_be_passed_as_a_step():
    assert Job.job.offset == Step.job.offset


@pytest.mark.parametrize("counter", ["arrival_count", "shared_step_counter"])
def test_a_contended_counter_has_its_own_cache_line(counter):
    offsets = {name: getattr(Job, name).offset for name, _ in Job._fields_ if not name.startswith("_padding")}
    offsets["arrays"] = get_descriptor_offset(0)
    line_indices = {name: offset // CACHE_LINE_BYTES for name, offset in offsets.items()}
    assert [name for name, index in line_indices.items() if index == line_indices[counter]] == [counter]


def test_per_thread_structs_fill_whole_cache_lines():
    assert (sizeof(Mailbox), sizeof(TaskQueue)) == (CACHE_LINE_BYTES, 2 * CACHE_LINE_BYTES)


def test_descriptor_offsets_match_the_job_type():
    assert get_descriptor_offset(2) == get_job_type(3).arrays.offset + 2 * sizeof(ArrayDescriptor)


def test_assigning_an_undeclared_field_is_an_error():
    with pytest.raises(AttributeError):
        get_job_type(1)().undeclared_field = 1
