import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbuild.errors import UsageError
from kbuild.settings import Settings, load_settings
from kbuild.target import Accel, Target


def load(folder, text, name="kbuild.toml", **flags):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(folder, flags)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KBUILD_TORCH", "2.11 2.12")
    monkeypatch.setenv("KBUILD_ACCEL", "cu130")
    text = '[tool.kbuild]\npython = "3.12"\ntorch = "2.10"\naccel = "cu126"'
    loaded = load(tmp_path, text, "pyproject.toml", accel=["cpu"])
    assert (loaded.python, loaded.torch, loaded.accel) == (["3.12"], ["2.11", "2.12"], ["cpu"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('pyhton = "3.12"', "Did you mean 'python'"),
        ('gpu_arch = "8.0"', "Did you mean 'gpu-arch'"),
        ('toolchain = "cnda"', "Did you mean 'conda'"),
        ('[[overrides]]\nselect = "cu*"\ntest-comand = "x"', "Did you mean 'test-command'"),
        ('[[overrides]]\ngpu-arch = "8.0"', "select"),
        ("python = [3.10]", "in quotes"),
        ("jobs = 0", "jobs"),
        ("python = [", "not valid TOML"),
        ('python = "3.12"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = 'python = ["3.12"]\n\nformat = "wheel"\n'
    assert load(tmp_path, "\ufeff" + text.replace("\n", "\r\n").replace("wheel", "Wheel")) == load(
        tmp_path, text
    )


def test_overrides_apply_to_matching_targets_and_yield_to_flags(tmp_path):
    text = """
        test-requires = ["a"]
        variables = { SHARED = 1, MODE = "base" }
        [[overrides]]
        select = "cu*"
        gpu-arch = "9.0"
        test-command = "make check"
        test-requires = "b"
        variables = { MODE = "gpu", EXTRA = "file" }
    """
    gpu, cpu = Target("3.12", "2.11", "cu130"), Target("3.12", "2.11", "cpu")
    loaded = load(tmp_path, text)
    assert loaded.for_target(cpu).variables == {"SHARED": "1", "MODE": "base"}
    own = loaded.for_target(gpu)
    assert (own.gpu_arch, own.test_command, own.test_requires) == ("9.0", "make check", ["a", "b"])
    flagged = load(tmp_path, text, **{"gpu-arch": "8.0", "variables": {"EXTRA": "flag"}}).for_target(gpu)
    assert flagged.gpu_arch == "8.0"
    assert flagged.variables == {"SHARED": "1", "MODE": "gpu", "EXTRA": "flag"}


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    assert load(tmp_path, 'tests = "../checks"').tests == str(tmp_path.parent / "checks")
    assert load(tmp_path, 'tests = "git+https://host/a.git@v1"').tests == "git+https://host/a.git@v1"


@pytest.mark.parametrize("text", ["cpu", "cuda", "rocm", "cu118", "cu130", "rocm7.14", "rocm6.2.4"])
def test_accelerators_keep_torchs_spelling(text):
    assert str(Accel.parse(text.upper())) == text


def test_ids_round_trip():
    target = Target("3.13t", "2.11", "rocm7.2", "conda")
    assert target.id == "py313t-torch2.11-rocm7.2-conda"
    assert Target.parse(target.id) == target


values = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(st.sampled_from(Settings.__struct_encode_fields__), values, max_size=2))
def test_any_value_is_accepted_or_refused_clearly(flags):
    try:
        assert isinstance(load_settings(None, flags).for_target(Target("3.12", "2.11", "cpu")), Settings)
    except UsageError as error:
        assert "the flags" in str(error)


def test_env_is_relative_to_the_file_and_never_silently_beats_a_flag(tmp_path):
    (tmp_path / "venv" / "bin").mkdir(parents=True)
    (tmp_path / "venv" / "bin" / "python").touch()
    assert load(tmp_path, 'env = "venv"').env == str(tmp_path / "venv")
    assert not load(tmp_path, 'env = "venv"', torch=["2.9"]).env
    with pytest.raises(UsageError, match="--env decides"):
        load(tmp_path, "", env="python", torch=["2.9"])


def test_accelerators_in_one_string(tmp_path):
    assert load(tmp_path, 'accel = "cpu, cu130"').accel == ["cpu", "cu130"]
