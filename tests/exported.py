"""Call exported models as their users would: through an ONNX runtime, and from a compiled C program."""

import json
import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest

STRICT_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZER_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
if os.name == "nt":  # MinGW has no sanitizer runtime, so undefined behavior traps instead.
    SANITIZER_FLAGS = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]


def run_program(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    process = subprocess.run(command, capture_output=True, check=False, **options)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[:3000]
    return process.stdout


def create_onnx_session(path):
    """Use ONNX Runtime, or ONNX's reference evaluator on a Python version for which ONNX Runtime has no build."""
    if not find_spec("onnxruntime"):
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(str(path))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def run_onnx(path, data):
    """Return the outputs by name for a matrix or a dict of columns, and check the first row in a batch of one."""
    onnx = pytest.importorskip("onnx")
    onnx.checker.check_model(str(path), full_check=True)
    model, session = onnx.load(path), create_onnx_session(path)
    metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}["flashmlp"])
    feed = {}
    for entry in metadata["inputs"]:
        cells = data[entry["column"]] if "column" in entry else data
        if entry["dtype"] == "str":
            cells = [(cell or "").replace("\n", " ") for cell in cells]
        feed[entry["name"]] = np.array(cells, entry["dtype"])
    names, results = [output.name for output in model.graph.output], session.run(None, feed)
    first_row_results = session.run(None, {name: values[:1] for name, values in feed.items()})
    assert_close(first_row_results[-1], results[-1][:1], results[-1])
    return dict(zip(names, results, strict=True))


def run_c(path, data, flags=()):
    """Return the outputs by name. A dict must hold exactly the columns in use, in order."""
    header = path.with_suffix(".h").read_text(encoding="utf-8")
    prefix = re.search(r"^int (\w+)_predict", header, re.MULTILINE)[1]
    fields = re.findall(r"^    (double |const char \*)(in_\w+);", header, re.MULTILINE)
    if fields:
        rows = zip(*data.values(), strict=True)
        cells = b"".join(
            _serialize_cell(c_type, cell) for row in rows for (c_type, _), cell in zip(fields, row, strict=True)
        )
        read_statements = "".join(
            f"row.{name} = {'read_number' if 'double' in c_type else 'read_text'}(&cursor);" for c_type, name in fields
        )
        read_statements, argument = f"{prefix}_row row; {read_statements}", "&row"
    else:
        cells = np.asarray(data, float).tobytes()
        read_statements, argument = (
            f"double row[{data.shape[1]}]; memcpy(row, cursor, sizeof row); cursor += sizeof row;",
            "row",
        )
    array_names = re.findall(r"^    \w+ (prediction|probabilities)\[", header, re.MULTILINE)
    print_statements = "".join(
        f'for (int j = 0; j < {prefix.upper()}_OUTPUTS; j++) {{ printf("%.17g ", (double)answer.{name}[j]); }}'
        for name in array_names
    )
    label_match = re.search(r"^    ([a-z *]+)prediction;", header, re.MULTILINE)
    if label_match and "char" in label_match[1]:
        print_statements += (
            'printf("x"); for (const char *c = answer.prediction; *c; c++) { printf("%02x", *c & 255); }'
        )
    elif label_match:
        print_statements += 'printf("%.17g", (double)answer.prediction);'
    (path.parent / "caller.c").write_text(
        f"""#include <stdio.h>
        #include <string.h>
        #ifdef _WIN32
        #include <fcntl.h>
        #include <io.h>
        #endif
        {header}
        static char input[{len(cells)}];
        double read_number(char **cursor) {{ double x; memcpy(&x, *cursor, 8); *cursor += 8; return x; }}
        const char *read_text(char **cursor) {{
            char *s = *cursor; *cursor += strlen(s) + 1; return *s == 1 ? NULL : s;
        }}
        int main(void) {{
            #ifdef _WIN32
            _setmode(0, _O_BINARY);
            #endif
            char *cursor = input, *end = input + fread(input, 1, sizeof input, stdin);
            while (cursor < end) {{
                {prefix}_answer answer; {read_statements}
                if ({prefix}_predict({argument}, &answer)) return 1;
                {print_statements} puts("");
            }}
            return 0;
        }}""",
        encoding="utf-8",
    )
    shutil.copyfile(path, path.parent / "callee.c")  # MinGW can't open a name outside the ANSI code page.
    run_program("cc", *STRICT_FLAGS, *flags, "caller.c", "callee.c", "-lm", "-o", "caller", cwd=path.parent)
    stdout = run_program(str(path.parent / "caller"), input=cells, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    tokens = np.array([line.split() for line in stdout.decode().splitlines()], object)
    numbers = (tokens[:, :-1] if label_match else tokens).astype(float)
    results = dict(zip(array_names, np.hsplit(numbers, len(array_names)), strict=True))
    if label_match:
        labels = [bytes.fromhex(token[1:]).decode() if token[0] == "x" else float(token) for token in tokens[:, -1]]
        results["prediction"] = np.array(labels, object)
    return results


def _serialize_cell(c_type, cell):
    if "double" in c_type:
        return np.array(cell, float).tobytes()
    return (b"\1" if cell is None else cell.encode()) + b"\0"


def run_exported(path, data):
    return (run_c if path.suffix == ".c" else run_onnx)(path, data)


def assert_close(actual, expected, scale=None):
    """The tolerance is 1e-5 of each output's largest magnitude, or of 1 for probabilities."""
    assert actual.shape == expected.shape
    scale = np.abs(expected if scale is None else scale).max(axis=0)
    is_probability = expected.min() >= 0 and scale.max() <= 1
    assert (np.abs(actual - expected) <= 1e-5 * (1 if is_probability else scale)).all(), np.abs(actual - expected).max()
