"""Errors that name an option, which Python and the command line spell differently."""

from string.templatelib import Interpolation, Template, convert
from typing import NamedTuple

from flashmlp.errors import TableError


class OptionHint(NamedTuple):
    python: str
    command_line: str


class OptionHintError(TableError):
    """`message` interpolates OptionHints. `str(error)` has their Python spelling."""

    def __init__(self, message: Template | str) -> None:
        super().__init__(_render(message, for_command_line=False))
        self._command_line_message = _render(message, for_command_line=True)

    def format_for_command_line(self) -> str:
        return self._command_line_message


def create_read_option_hint(option: str, value: str | bool) -> OptionHint:
    """Return the hint to set the field `option` of ReadOptions to `value`."""
    flag = f"--{option} {value}" if isinstance(value, str) else f"--{option}" if value else f"--no-{option}"
    return OptionHint(f"read_options=ReadOptions({option}={value!r})", flag)


def _render(part: Template | Interpolation[object] | str, for_command_line: bool) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Template):
        return "".join(_render(child, for_command_line) for child in part)
    if isinstance(part.value, OptionHint):
        return part.value.command_line if for_command_line else part.value.python
    if isinstance(part.value, Template):
        return _render(part.value, for_command_line)
    return format(convert(part.value, part.conversion), part.format_spec)
