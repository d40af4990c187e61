"""Seeded fuzzing of the parsers of logs, binaries and packages. They may refuse, but not crash or hang."""

import io
import random
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from miniatures import (
    ENVIRONMENT,
    LINK_C10,
    SOUND,
    TORCH,
    compile_cuda,
    compile_module,
    make_conda,
    make_wheel,
)
from test_binary import hip_bundle, with_section

from kbuild.audit import audit_artifact
from kbuild.binary import DamagedBinaryError, read_binary
from kbuild.errors import UsageError
from kbuild.explain import explain_stream

pytestmark = [
    pytest.mark.timeout(1200),
    pytest.mark.parametrize("rounds", [250, pytest.param(3000, marks=pytest.mark.full)]),
]
EXTREMES = [
    b"\0",
    b"\xff" * 8,
    b"\0" * 8,
    b"\xff\xff\xff\x7f",
    b"\x01",
    b"\n",
    b"{",
    b"9" * 5000,
    b"\x1b[",
    b"%s",
]


def mutated(data, rng, regions=()):
    """Binaries keep their length, or every offset in them would be wrong at once."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        position = rng.randrange(*rng.choice(regions)) if regions else rng.randrange(len(data) + 1)
        piece = rng.choice([rng.randbytes(1), rng.randbytes(4), rng.choice(EXTREMES)])
        data[position : position + (len(piece) if regions else rng.randrange(8))] = piece
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def audited(path):
    msgspec.json.encode(audit_artifact(path, TORCH, environment=ENVIRONMENT, gpu_archs=["9.0", "gfx942"]))


def test_logs(rounds):
    rng = random.Random(1)
    written = tomllib.loads(Path(__file__).with_name("written_logs.toml").read_text("utf-8"))
    lines = [log.encode() for logs in written.values() for log in logs]
    lines += [
        b"Successfully built fast",
        b"ERROR: Failed building wheel for fast",
        b"#3 1.0 ",
        b"torch==2.1.0+cu121",
    ]
    for _ in range(rounds):
        log = b"\n".join(mutated(line, rng) for line in rng.sample(lines, rng.randint(1, 4)))
        with suppress(UsageError):
            msgspec.json.encode(explain_stream(io.BytesIO(log)))


def test_binaries(rounds, tmp_path, cuda_13):
    rng = random.Random(2)
    cuda = compile_cuda(cuda_13, tmp_path / "cuda.so", "--cudart=none").read_bytes()
    hip = with_section(tmp_path, ".hip_fatbin", hip_bundle("gfx942")).read_bytes()
    module = compile_module(tmp_path / "module", SOUND, *LINK_C10).read_bytes()
    refused = 0
    for _ in range(rounds):
        data = rng.choice([cuda, hip, module])
        landmarks = [data.find(magic) for magic in (b"\x50\xed\x55\xba", b"__CLANG") if magic in data]
        regions = [
            (0, 2500),
            (len(data) - 2000, len(data)),
            (0, len(data)),
            *((at, at + 160) for at in landmarks),
        ]
        (tmp_path / "mutant.so").write_bytes(mutated(data, rng, regions))
        try:
            read_binary(tmp_path / "mutant.so")
        except DamagedBinaryError:
            refused += 1
        else:
            audited(make_wheel(tmp_path, {"fast/_C.so": tmp_path / "mutant.so"}))
    assert 0 < refused < rounds


def test_archives_and_metadata(rounds, tmp_path):
    rng = random.Random(3)
    files = {
        "fast/_C.so": compile_module(tmp_path / "module", SOUND, *LINK_C10),
        "fast/__init__.py": "import torch",
    }
    sound = {
        path: path.read_bytes()
        for path in (
            make_wheel(tmp_path, files),
            make_conda(tmp_path, files),
            make_conda(tmp_path, files, suffix=".tar.bz2"),
        )
    }
    with zipfile.ZipFile(next(iter(sound))) as wheel:
        texts = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info" in name}
    index = b'{"name": "fast", "version": "1.0", "build": "cuda129_0", "subdir": "linux-64", "depends": '
    index += b'["pytorch >=2.10.0,<2.11.0a0 cuda*", "python_abi 3.12.* *_cp312", "__glibc >=2.28"]}'
    for _ in range(rounds):
        path, data = rng.choice(list(sound.items()))
        path.write_bytes(mutated(data, rng, [(0, len(data)), (max(0, len(data) - 500), len(data))]))
        audited(path)
        name, text = rng.choice(list(texts.items()))
        audited(make_wheel(tmp_path, files, then={name: mutated(text, rng)}))
        if rng.random() < 0.3:
            audited(make_conda(tmp_path, files, then={"info/index.json": mutated(index, rng)}))
