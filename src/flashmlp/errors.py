"""The package's exceptions, its size limits and the validation of arguments."""

import math
import os
import warnings
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path

MAX_COLUMN_COUNT = 20_000
MAX_CLASS_COUNT = 10_000
MAX_PARAMETER_COUNT = 500_000_000
MAX_LAYER_COUNT = 2_000
MAX_FORMULA_NODE_COUNT = 2_000
MAX_FORMULA_FUNCTION_COUNT = 50
MAX_FORMULA_COUNT = 100
MAX_WORKBOOK_BYTES = 1_000_000_000


class FlashMLPError(ValueError):
    """Invalid input. The message is one line that names the cause and the fix."""

    def format_for_command_line(self) -> str:
        """Return the message, with any option spelled as a flag."""
        return str(self)


class TableError(FlashMLPError):
    """A table that can't be read, or that does not match the model's schema."""


class ModelFileError(FlashMLPError):
    """A file that is not a complete flashmlp model of a supported version."""


class FormulaError(FlashMLPError):
    """A user-defined function that can't be traced into a formula."""


class DivergenceError(FlashMLPError):
    """Training produced a loss or weights that are not finite."""


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn with the location of the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))


def create_missing_extra_error(requirement: str, extra: str) -> FlashMLPError:
    return FlashMLPError(f'{requirement}: pip install ".[{extra}]" in the flashmlp source directory.')


def check_limit(item_name: str, count: int, limit: int, hint: str = "") -> None:
    if count > limit:
        raise FlashMLPError(f"Too many {item_name}: {count:,}, and the limit is {limit:,}. {hint}".strip())


def look_up_option[T](option_name: str, key: object, options: Mapping[str, T]) -> T:
    if not isinstance(key, str) or key not in options:
        raise FlashMLPError(f"Unknown {option_name} {key!r}; choose from {', '.join(options)}.")
    return options[key]


def check_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise FlashMLPError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_number(
    name: str, value: object, minimum: float = 0, maximum: float = math.inf, *, exclude_minimum: bool = False
) -> float:
    """Return `value` as a float in [minimum, maximum). `exclude_minimum` excludes the minimum."""
    if not isinstance(value, Real) or not minimum <= float(value) < maximum or (exclude_minimum and value == minimum):
        raise FlashMLPError(
            f"{name} must be a number in {'(' if exclude_minimum else '['}{minimum:g}, {maximum:g}), not {value!r}."
        )
    return float(value)
