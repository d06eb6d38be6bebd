import gzip
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

from pytest_accelsmoke.checkpoints.verify import inspect_checkpoint
from tests.checkpoints.making import saved, weights


def write_zip(*members):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for member in members:
                archive.writestr(member, "content")

    return write


def write_bytes(content):
    return lambda path: path.write_bytes(content)


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "model_config.yaml")


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        # 123 is `{`, which follows the length in a safetensors file.
        ("w.gguf", write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 123, 1)), "GGUF"),
        ("w.bin", write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 1, 1)), "GGUF"),
        ("w.npz", lambda path: np.savez(path, w=np.ones(3)), "npz"),
        ("w.npz", lambda path: np.savez_compressed(path, w=np.ones(3)), "npz"),
        ("w.npy", lambda path: np.save(path, np.ones(3)), "npy"),
        ("w.onnx", write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x052.9.0"), "ONNX"),
        ("w.onnx", write_bytes(b"\x08\x08\x3a\x10" + bytes(16)), "ONNX"),
        ("tf_model.h5", write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(9)), "HDF5"),
        ("flax_model.msgpack", write_bytes(b"\x82\xa6params\x80\xa1b\x01"), "Flax"),
        ("w.tflite", write_bytes(b"\x1c\0\0\0TFL3" + bytes(9)), "TensorFlow Lite"),
        ("w.pt", write_zip("w/data.pkl", "w/constants.pkl"), "TorchScript"),
        ("w.keras", write_zip("config.json", "model.weights.h5"), "Keras"),
        ("w.pt", write_bytes(gzip.compress(b"content")), "gzip"),
        ("w.pdparams", write_bytes(pickle.dumps({"w": [1.0]})), "plain pickle"),
        ("w.nemo", write_tar, "tar"),
    ],
)
def test_another_format_is_named_and_not_called_damaged(run, tmp_path, name, write, words):
    write(tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        result = run("verify", path)
        result.assert_fault("unsupported-layout", words)
        assert result.json["summary"].startswith("NOT VERIFIED")
    assert [found.severity for found in inspect_checkpoint(tmp_path).findings] == ["note"]


def test_weights_that_are_read_go_before_those_that_are_not(run, tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    path = saved(tmp_path / "model.safetensors", weights())
    run("verify", tmp_path).assert_healthy()
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert [found.severity for found in inspect_checkpoint(tmp_path).findings] == ["fail"]
