"""Write a fitted model as ONNX or C. Both translate its operations, and depend on no column type, layer or task."""

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from flashmlp.concurrency import import_uninterrupted
from flashmlp.errors import FlashMLPError, create_missing_extra_error
from flashmlp.export.c_model import generate_c_files
from flashmlp.export.model import ExportModel
from flashmlp.files import PathLike, replace_atomically
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.tabular_model import TabularModel
from flashmlp.tables.tasks import Decision, Identity

__all__ = ["export_model"]


def export_model(
    model: TabularModel | FittedNetwork, path: PathLike, decision: Decision | None = None
) -> dict[Path, int]:
    """Write a .onnx file, or a .c file and its header, and return the size of each in bytes.

    `decision` decodes a network's outputs. A tabular model has its own.
    """
    path = Path(path)
    exported = (
        ExportModel.from_tabular_model(model)
        if isinstance(model, TabularModel)
        else ExportModel.from_network(model, decision or Identity())
    )
    if path.suffix.lower() == ".c":
        contents = generate_c_files(exported, path)
    elif path.suffix.lower() != ".onnx":
        raise FlashMLPError(f"The format of {path.name!r} is unknown; end the name with .onnx or .c.")
    elif find_spec("onnx") is None:
        raise create_missing_extra_error("Export to ONNX needs the onnx package", "onnx")
    else:
        import_uninterrupted("onnx")
        from flashmlp.export.onnx_model import generate_onnx_file

        contents = {path: generate_onnx_file(exported)}
    with ExitStack() as stack:  # Neither file is replaced until both are written.
        for output_path, content in contents.items():
            stack.enter_context(replace_atomically(output_path)).write_bytes(content)
    return {output_path: len(content) for output_path, content in contents.items()}
