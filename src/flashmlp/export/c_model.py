"""Generate the C source and its header: the row type, encoder, ensemble and decision."""

from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from flashmlp.errors import FlashMLPError
from flashmlp.export.c_encoder import add_encoder
from flashmlp.export.c_function import FunctionBuilder, index_array
from flashmlp.export.c_network import build_network_function
from flashmlp.export.c_runtime import RUNTIME_FUNCTIONS
from flashmlp.export.c_syntax import (
    format_array_definition,
    format_comment,
    format_identifier,
    format_initializer,
    format_number,
    format_string,
    get_c_type,
)
from flashmlp.export.inputs import ExportInput
from flashmlp.export.model import FLOAT64, ExportModel
from flashmlp.tables.tasks import ArgMax, Identity, Threshold

_BANNER = "/* Exported by flashmlp."
_HEADER = Template("""\
$banner C99; link with libm. Its arrays take $stack_bytes bytes of stack. */
#ifndef ${macro_prefix}_FLASHMLP_H
#define ${macro_prefix}_FLASHMLP_H
#ifdef __cplusplus
extern "C" {
#endif

#define ${macro_prefix}_INPUTS $input_count
#define ${macro_prefix}_OUTPUTS $output_count

$declarations
/* Returns 0, or -1 without writing `answer` if $error_condition. It is thread-safe. */
$signature;

#ifdef __cplusplus
}
#endif
#endif
""")
# MSVC's default C mode has no `restrict`, and its headers use that name in __declspec, so it can't be redefined.
_RESTRICT_MACRO = """\
#ifdef _MSC_VER
#define FLASHMLP_RESTRICT __restrict
#else
#define FLASHMLP_RESTRICT restrict
#endif
"""
_INCLUDES = "".join(f"#include <{name}.h>\n" for name in ("math", "stddef", "stdint", "string"))
_LABEL_TYPES = {"O": "const char *", "f": "double ", "i": "long long ", "b": "int "}


class _Source(NamedTuple):
    """The parts of the two files, to which each stage of the model appends."""

    declarations: list[str]  # Of the header.
    functions: list[str]
    arrays: list[str]
    predict: FunctionBuilder


def generate_c_files(model: ExportModel, path: Path) -> dict[Path, bytes]:
    header_path, prefix = path.with_suffix(".h"), format_identifier(path.stem)
    if header_path.is_file() and not header_path.read_bytes().startswith(_BANNER.encode()):
        raise FlashMLPError(f"The header would replace {header_path}, which is not an export; choose another name.")
    prefix = prefix if prefix[:1].isalpha() else f"model_{prefix}".rstrip("_")
    real, architecture = get_c_type(model.dtype), model.ensemble.architecture

    source = _Source([], [], [], FunctionBuilder(FLOAT64))
    source.predict.add_line(f"{real} x[{architecture.input_count}], y[{architecture.output_count}];")
    source.predict.stack_bytes += (architecture.input_count + model.output_count) * model.dtype.itemsize
    row_parameter = _add_inputs(source, model, prefix)
    _add_ensemble(source, model)
    _add_decision(source, model, prefix)
    source.predict.add_line("return 0;")

    signature = f"int {prefix}_predict({row_parameter}, {prefix}_answer *answer)"
    functions = [*source.functions, source.predict.format_definition(signature)]
    for name, definition in reversed(RUNTIME_FUNCTIONS.items()):
        if any(f"{name}(" in function for function in functions):
            functions.insert(0, Template(definition).substitute(real=real))
    header = _HEADER.substitute(
        banner=_BANNER,
        stack_bytes=f"{source.predict.stack_bytes:,}",
        macro_prefix=prefix.upper(),
        input_count=len(model.inputs) or architecture.input_count,
        output_count=model.output_count + model.has_implicit_first_label,
        declarations="\n".join(source.declarations),
        error_condition="a result is NaN" if model.encoder else "an input is not finite or a result is NaN",
        signature=signature,
    )
    # The source repeats its header, since not every file name is valid in an #include.
    text = "\n".join([header, _INCLUDES, _RESTRICT_MACRO, *functions[:-1], *source.arrays, functions[-1]])
    return {path: text.encode(), header_path: header.encode()}


def _format_typedef(name: str, members: list[str]) -> str:
    return "\n".join(["typedef struct {", *(f"    {member}".rstrip() for member in members), f"}} {name};\n"])


def _create_field_names(columns: Mapping[int, ExportInput]) -> dict[int, str]:
    """The prefix avoids collisions with keywords and macros."""
    names, used_names = {}, set[str]()
    for index, column in columns.items():
        name = "in_" + (format_identifier(column.name)[:50].rstrip("_") or str(index + 1))
        while name in used_names:
            name += f"_{index + 1}"
        used_names.add(name)
        names[index] = name
    return names


def _add_inputs(source: _Source, model: ExportModel, prefix: str) -> str:
    """Compute the features `x`, and return the declaration of the parameter `row`."""
    if not model.encoder:
        input_count = model.ensemble.architecture.input_count
        with source.predict.open_loop(input_count):
            source.predict.add_line(f"x[j] = ({get_c_type(model.dtype)})row[j];")
            source.predict.add_line("if (is_missing(x[j] * 0)) return -1;")
        return f"const double row[{input_count}]"
    row_type, field_names, members = f"{prefix}_row", _create_field_names(model.inputs), []
    for index, column in model.inputs.items():
        comment = format_comment(f"{column.name}: {column.kind} {', '.join(column.levels[:12])}".strip())
        members.append(f"{'const char *' if column.is_text else 'double '}{field_names[index]}; {comment}")
    source.declarations.append(
        "/* NAN, or NULL for text, is missing. Text is UTF-8, true is 1, and a date is seconds since 1970 UTC. */"
    )
    source.declarations.append(_format_typedef(row_type, members))
    source.arrays.extend(add_encoder(source.predict, model.encoder, row_type, field_names))
    return f"const {row_type} *row"


def _add_ensemble(source: _Source, model: ExportModel) -> None:
    """Compute the calibrated `blend` from `x`. Members with the same statements share a function."""
    real, ensemble, output_count, predict = get_c_type(model.dtype), model.ensemble, model.output_count, source.predict
    parameters = f"const {real} *FLASHMLP_RESTRICT x, const {real} *FLASHMLP_RESTRICT w, {real} *FLASHMLP_RESTRICT y"
    name_by_body, members, max_stack_bytes = dict[str, str](), [], 0
    for index, (member, factors) in enumerate(zip(ensemble.members, ensemble.factors, strict=True)):
        function, weights = build_network_function(member, model.dtype)
        max_stack_bytes = max(max_stack_bytes, function.stack_bytes)
        if (body := "".join(function.lines)) not in name_by_body:
            name_by_body[body] = f"network{len(name_by_body)}"
            source.functions.append(function.format_definition(f"static void {name_by_body[body]}({parameters})"))
        source.arrays.append(f"static const {real} weights{index}[] = {format_initializer(weights)};\n")
        members.append(f"{{{name_by_body[body]}, weights{index}, {format_initializer(factors.astype(FLOAT64))}}}")
    fields = (
        f"void (*run)(const {real} *, const {real} *, {real} *); const {real} *weights; double factors[{output_count}];"
    )
    source.arrays.append(format_array_definition(f"static const struct {{ {fields} }} members", members))
    predict.add_line(f"double blend[{output_count}] = {format_initializer(ensemble.offset.astype(FLOAT64))};")
    predict.stack_bytes += max_stack_bytes + output_count * FLOAT64.itemsize
    with predict.open_loop(len(members), "m"):
        predict.add_line("members[m].run(x, members[m].weights, y);")
        with predict.open_loop(output_count):
            predict.add_line("blend[j] += members[m].factors[j] * (double)y[j];")
    with predict.open_loop(output_count):
        predict.add_line("if (is_missing(blend[j])) return -1;")
    if model.calibration:
        blend = index_array("blend", output_count)
        predict.add_formula(model.calibration, [blend], [blend])


def _add_decision(source: _Source, model: ExportModel, prefix: str) -> None:
    """Declare the struct `answer`, and fill it from `blend`."""
    predict, size, label_declarations = source.predict, f"[{prefix.upper()}_OUTPUTS]", []
    comment = format_comment(", ".join(model.target_names)) if model.target_names else ""
    match model.decision:
        case Identity():
            members = [f"double prediction{size}; {comment}"]
            with predict.open_loop(model.output_count):
                predict.add_line("answer->prediction[j] = blend[j];")
        case Threshold(threshold):
            members = [f"int prediction{size}; {comment}", f"double probabilities{size};"]
            with predict.open_loop(model.output_count):
                predict.add_line("answer->probabilities[j] = blend[j];")
                predict.add_line(f"answer->prediction[j] = blend[j] > {format_number(threshold)};")
        case ArgMax():
            label_type = _LABEL_TYPES[model.labels.dtype.kind]
            members = [
                f"{label_type}prediction; {comment}",
                "int index; /* of that label */",
                f"double probabilities{size};",
            ]
            declaration = f"{label_type}const {prefix}_labels"
            label_declarations.append(f"extern {declaration}{size};\n")
            source.arrays.append(format_array_definition(declaration, map(_format_label, model.labels.tolist())))
            _add_argmax(predict, model, f"{prefix}_labels")
    source.declarations.extend([_format_typedef(f"{prefix}_answer", members), *label_declarations])


def _add_argmax(predict: FunctionBuilder, model: ExportModel, labels: str) -> None:
    if model.has_implicit_first_label:
        predict.add_line("answer->probabilities[0] = 1 - blend[0];")
    with predict.open_loop(model.output_count):
        predict.add_line(f"answer->probabilities[j{' + 1' * model.has_implicit_first_label}] = blend[j];")
    predict.add_line("answer->index = 0;")
    with predict.open_loop(len(model.labels)):
        predict.add_line("if (answer->probabilities[j] > answer->probabilities[answer->index]) answer->index = (int)j;")
    predict.add_line(f"answer->prediction = {labels}[answer->index];")


def _format_label(label: str | float) -> str:
    if not isinstance(label, str):
        return format_number(label) if isinstance(label, float) else str(int(label))
    if "\0" in label:
        raise FlashMLPError(f"The label {label!r} has a NUL character, which ends a C string; rename it.")
    return format_string(label)
