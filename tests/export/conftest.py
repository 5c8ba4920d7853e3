import pytest


@pytest.fixture(params=[".onnx", ".c"])
def path(request, tmp_path):
    if request.param == ".onnx":
        pytest.importorskip("onnx")
    return tmp_path / f"model{request.param}"
