import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flashmlp.cli import main
from flashmlp.tables.io import delimited

FLASHMLP_COMMAND = [sys.executable, "-m", "flashmlp"]
FILE_SHARE_READ, FILE_SHARE_WRITE = 1, 2
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train absent.csv -t price -o sold", "absent.csv does not exist"),
        ("train homes.csv -t prize -o sold", "the closest is 'price'"),
        ("train homes.csv -t , -o sold", "Column ',' is missing"),
        ("train homes.csv -t id -o sold", "identifier"),
        ("train empty.csv -t price -o sold", "is empty"),
        ("train names.csv -t price -o sold", "no rows"),
        ("train homes.csv -t price -o sold --drop twon", "the closest is 'town'"),
        ("train homes.csv -t price -o sold --hidden wide", "such as 256,128"),
        ("train homes.csv -t price -o sold --hidden 1000000000", "the limit is"),
        ("train homes.csv -t sold -o sold --task classify --loss poisson", "for regression"),
        ("train empty.csv -t price -o sold --preset quick", "fast, balanced"),
        ("train empty.csv -t price -o absent/model", "the directory absent does not exist"),
        ("train empty.csv -t price -o parts", "is a directory"),
        ("train empty.csv -t price -o homes.csv/model", "Can't write"),
        ("train homes.csv -t price -o -", "not standard output"),
        ("train homes.csv -t price -o parts/../homes.csv", "overwrite the input"),
        ("predict price homes.csv -o link.csv", "overwrite the input homes.csv"),
        ("predict price homes.csv -o price", "overwrite the input price"),
        ("predict price parts -o parts/1.csv", "overwrite the input"),
        ("predict absent homes.csv", "no model file"),
        ("predict homes.csv price", "not a flashmlp model"),
        ("predict truncated homes.csv -o out.csv", "damaged"),
        ("predict price names.csv -o out.csv", "no rows"),
        ("predict price parts -o out.csv", "Column 'town' is missing"),
        ("predict price late.csv -o out.csv", "'big' in row 301"),
        ("predict price homes.csv -o out.csv --keep di", "is missing"),
        ("predict price homes.csv -o out.xlsx", ".parquet"),
        ("predict price homes.csv -o out.csv --jobs 0", "other than 0"),
        ("predict price blank.csv --keep prediction", "Can't --keep"),
        ("evaluate price parts", "--target"),
        ("evaluate price blank.csv", "nothing to score"),
        ("predict sold homes.csv --interval 0.9 -o out.csv", "Intervals are for a regression"),
        ("predict price homes.csv --interval 90 -o out.csv", "in (0, 1)"),
        ("report price homes.csv -o homes.csv", "overwrite the input"),
        ("report price names.csv -o page.html", "no rows"),
        ("export price -o price", "overwrite the input"),
        ("export price -o price.exe", ".onnx or .c"),
        ("lesson nand", "choose from xor"),
        ("info truncated", "damaged"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(run_cli, monkeypatch, command_line, message):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTER_COUNT", 2000)
    Path("parts").mkdir()
    Path("link.csv").hardlink_to("homes.csv")
    Path("truncated").write_bytes(Path("price").read_bytes()[:-9])
    Path("late.csv").write_bytes(Path("homes.csv").read_bytes() + b"1,big,Bern,1,no\n")
    texts = {"empty": "", "names": "area,town,price\n", "out": "earlier", "parts/1": "area\n50\n"}
    for name, text in (texts | {"blank": "area,town,price,prediction\n50,Bern,,1\n"}).items():
        Path(f"{name}.csv").write_text(text)
    files_before = read_all_files()
    result = run_cli(command_line, status=1)
    assert (result.stdout, result.stderr.count("\n"), read_all_files()) == ("", 1, files_before)
    assert message in result.stderr


@pytest.mark.parametrize("command_line", ["trian", "train homes.csv", "predict price", "info price --jsn"])
def test_a_mistyped_command_points_to_the_help(run_cli, command_line):
    assert run_cli(command_line, status=2).stderr.endswith("--help'.\n")


@pytest.mark.parametrize(
    ("command_line", "module_name"),
    [
        ("--help", "numpy"),
        ("predict price homes.csv", "sklearn"),
        ("evaluate sold homes.csv", "sklearn"),
        ("info price", "sklearn"),
    ],
)
def test_commands_skip_slow_imports_that_they_do_not_need(run_cli, command_line, module_name):
    script = f"import sys, flashmlp.cli; assert flashmlp.cli.main() == 0; assert {module_name!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *command_line.split()], check=True, capture_output=True)


def test_closed_streams_are_empty(run_cli, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    assert main(["predict", "price", "-"]) == 1
    assert "standard input is empty" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "nt", reason="only Windows locks open files")
@pytest.mark.parametrize("share_mode", [FILE_SHARE_READ, FILE_SHARE_READ | FILE_SHARE_WRITE], ids=["Excel", "shared"])
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_output_that_is_open_elsewhere_is_one_line(run_cli, name, share_mode):
    import _winapi

    Path(name).write_text("earlier")
    files_before = read_all_files()
    handle = _winapi.CreateFile(name, _winapi.GENERIC_READ, share_mode, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        result = run_cli(f"predict price homes.csv -o {name}", status=1)
    finally:
        _winapi.CloseHandle(handle)
    assert (result.stdout, result.stderr.count("\n"), read_all_files()) == ("", 1, files_before)
    assert f"Can't write {name}: it is open in another program" in result.stderr


def test_redirections_cannot_destroy_the_input(run_cli):
    files_before = read_all_files()
    with Path("homes.csv").open("r+b") as file:
        stdin_process = subprocess.run(
            [*FLASHMLP_COMMAND, "predict", "price", "-", "-o", "homes.csv"], stdin=file, check=False
        )
        stdout_process = subprocess.run([*FLASHMLP_COMMAND, "predict", "price", "homes.csv"], stdout=file, check=False)
    assert (stdin_process.returncode, stdout_process.returncode, read_all_files()) == (1, 1, files_before)


def test_a_closed_pipe_prints_no_error(run_cli):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = subprocess.run(
        [*FLASHMLP_COMMAND, "predict", "price", "homes.csv"], stdout=write_fd, stderr=subprocess.PIPE
    )
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (141, b"")


@requires_posix
def test_a_sigint_that_a_library_suppresses_still_ends_the_command():
    script = """
import contextlib, signal, sys, time
from flashmlp import cli
def suppress_interrupt(arguments):
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    time.sleep(30)
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.run_command = suppress_interrupt
sys.exit(cli.main([]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 130


@requires_posix
def test_ctrl_c_while_duckdb_starts_does_not_abort():
    script = """
import enum, os, signal, sys
from flashmlp.tables.io.database import open_database
def send_interrupt(frame, event, _):
    if frame.f_code is enum.EnumType._create_.__code__:
        os.kill(os.getpid(), signal.SIGINT)
        sys.setprofile(None)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.setprofile(send_interrupt), sys.modules["threading"].setprofile(send_interrupt)
try:
    open_database("").__enter__()
except KeyboardInterrupt:
    sys.exit(130)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 130


@requires_posix
def test_ctrl_c_on_a_terminal_ends_the_progress_bar_and_keeps_the_earlier_model(run_cli):
    files_before, (master_fd, slave_fd), terminal_output = read_all_files(), os.openpty(), b""
    command_line = [
        *FLASHMLP_COMMAND,
        "train",
        "homes.csv",
        "-t",
        "price",
        "-o",
        "price",
        "--epochs",
        "1000000",
        "--time-limit",
        "60",
    ]
    with subprocess.Popen(
        command_line,
        stderr=slave_fd,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(slave_fd)
        while b"%" not in terminal_output:
            terminal_output += os.read(master_fd, 4096)
        process.send_signal(signal.SIGINT)
        while b"Interrupted." not in terminal_output:
            terminal_output += os.read(master_fd, 4096)
    os.close(master_fd)
    assert (process.returncode, read_all_files()) == (130, files_before)
    assert b"Training" in terminal_output
    assert b"Traceback" not in terminal_output
