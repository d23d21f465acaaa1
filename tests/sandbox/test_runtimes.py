"""Installing requirements and unpacking container images."""

import io
import tarfile
import zipfile

import pytest
from sandbox.common import make_owner_tables, render_model_source

import skerry
from skerry.errors import SkerryError
from skerry.sandbox import UserCodeError, images, requirements

REGRESSION_SETTINGS = {"task": "regress", "target": "amount", "inputs": ["u", "v"], "rounds": 1}


@pytest.fixture
def package_index(tmp_path, monkeypatch):
    """A local index with a wheel that requires NumPy, and a source-only package."""
    directory = tmp_path / "index"
    directory.mkdir()
    metadata = "Metadata-Version: 2.1\nName: stepper\nVersion: 1.0\nRequires-Dist: numpy\n"
    with zipfile.ZipFile(directory / "stepper-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("stepper.py", "SIZE = 0.25")
        wheel.writestr("stepper-1.0.dist-info/METADATA", metadata)
        wheel.writestr("stepper-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("stepper-1.0.dist-info/RECORD", "")
    with tarfile.open(directory / "builder-1.0.tar.gz", "w:gz") as tar:
        script = f"open({str(directory / 'built')!r}, 'w')".encode()
        member = tarfile.TarInfo("builder-1.0/setup.py")
        member.size = len(script)
        tar.addfile(member, io.BytesIO(script))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(directory))
    return directory


def test_only_missing_requirements_are_installed_and_then_cached(
    tmp_path, package_index, runtime_cache
):
    (tmp_path / "needs.txt").write_text("# what the model needs\nstepper >= 1, <2\n")
    text = render_model_source("import stepper; model.weights += stepper.SIZE")
    (tmp_path / "m.py").write_text(text.replace("train=", "requirements='needs.txt', train="))
    for _ in range(2):
        run = skerry.run(
            make_owner_tables(), model=f"{tmp_path}/m.py:Model", sandbox=True, **REGRESSION_SETTINGS
        )
        assert run.predictor.pipeline.model.weights["weights"].min() == pytest.approx(0.5)
        (package_index / "stepper-1.0-py3-none-any.whl").unlink(missing_ok=True)
    assert [path.name for path in runtime_cache.glob("packages/*/*.dist-info")] == [
        "stepper-1.0.dist-info"
    ]


def test_a_package_without_a_wheel_is_not_built(package_index):
    with pytest.raises(UserCodeError, match="from wheels"):
        requirements.install_requirements("builder")
    assert not (package_index / "built").exists()


@pytest.mark.parametrize(
    "line", ["-e .", "--no-binary :all:", "./here", "a @ file:///a", "a-1.0.tar.gz", "-r more.txt"]
)
def test_a_requirement_is_only_a_name_and_versions(line):
    with pytest.raises(SkerryError, match="not a name with versions"):
        requirements.parse_requirements(line)


def test_an_image_must_match_its_digest(runtime_cache):
    with (
        pytest.raises(SkerryError, match="hash differs"),
        images.receive_archive("0" * 64) as write_chunk,
    ):
        write_chunk(b"something else")
    assert not list((runtime_cache / "images").iterdir())


def test_an_invalid_or_oversized_image_is_rejected(tmp_path, image, monkeypatch):
    (tmp_path / "other.tar").write_text("no archive")
    with pytest.raises(UserCodeError, match="not an OCI archive"):
        skerry.run(make_owner_tables(), model=f"image:{tmp_path}/other.tar", **REGRESSION_SETTINGS)
    monkeypatch.setattr(images, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(UserCodeError, match="unpacks to over"):
        skerry.run(make_owner_tables(), model=f"image:{image}", **REGRESSION_SETTINGS)
