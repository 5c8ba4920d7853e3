"""Column names as command-line arguments give them."""

from collections.abc import Container, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class CommaSeparatedNames:
    """Each value is a comma-separated list of names, unless a column has that exact name."""

    values: tuple[str, ...]

    def resolve(self, known_names: Container[str]) -> list[str]:
        return [
            name for value in self.values for name in ([value] if value in known_names else value.split(",")) if name
        ]

    def __iter__(self) -> Iterator[str]:
        """Yield every name that `resolve` may return."""
        return iter([*self.values, *self.resolve(())])
