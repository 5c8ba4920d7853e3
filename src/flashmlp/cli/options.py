"""Arguments that several commands take. An omitted option is None, so that the library's default applies."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from flashmlp.tables import ReadOptions, Schema
    from flashmlp.tables.name_lists import CommaSeparatedNames

DataPath = Annotated[
    str, Argument(metavar="DATA", help="A CSV, TSV, Parquet, JSON Lines or xlsx file, a directory, or - for stdin.")
]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model file.")]
AsJson = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
JobCount = Annotated[int | None, Option("--jobs", metavar="N", help="The number of threads; by default every core.")]
WeightColumn = Annotated[str | None, Option("--weight", metavar="COLUMN", help="The column of sample weights.")]
TargetColumns = Annotated[
    list[str] | None,
    Option("--target", "-t", metavar="COLUMNS", help="The target columns, if not named as in training."),
]


@dataclass(frozen=True)
class ReadFlags:
    """The options of every command that reads a table."""

    encoding: Annotated[str | None, Option(metavar="NAME", help="The text encoding, such as gbk or cp1252.")] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="With no header, columns are named 1, 2, 3...")
    ] = None
    decimal: Annotated[Literal["point", "comma"] | None, Option(help="The decimal separator, if ambiguous.")] = None
    dates: Annotated[Literal["day-first", "month-first"] | None, Option(help="How to read 01/02/2024.")] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet.")] = None

    def to_read_options(self, training_schema: Schema | None = None) -> ReadOptions:
        from flashmlp.tables import ReadOptions

        arguments = omit_none_values(**asdict(self))
        if training_schema and training_schema.unnamed_column_count:
            arguments.setdefault("header", False)  # A first row of text would be read as the header.
        return ReadOptions(**arguments)


def expand_read_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the keyword-only parameter `read_flags` by one for each field, since Typer has no option groups."""
    flag_parameters = inspect.signature(ReadFlags).parameters
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "read_flags":
            parameters += [flag.replace(kind=parameter.kind) for flag in flag_parameters.values()]
        else:
            parameters.append(parameter)

    def call_command(**arguments: Any) -> None:
        read_flags = ReadFlags(**{name: arguments.pop(name) for name in flag_parameters})
        command(**arguments, read_flags=read_flags)

    call_command.__doc__ = command.__doc__
    call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call_command


def omit_none_values(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def parse_column_names(values: Sequence[str] | None) -> CommaSeparatedNames:
    from flashmlp.tables.name_lists import CommaSeparatedNames  # Its package imports NumPy.

    return CommaSeparatedNames(tuple(values or ()))
