import pytest
from language.backbones import write_tiny_backbone

pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_tiny_backbone(tmp_path_factory.mktemp("backbones") / "acme" / "tiny")


@pytest.fixture(scope="session")
def small_job_settings(backbone):
    """Return the settings of a small forecast."""
    task = {"target": "temp", "horizon": 12, "lookback": 48, "stride": 7}
    model = {"model": "lm-weather", "backbone": backbone, "layers": 2, "backbone_bits": 32}
    return task | model | {"rounds": 2, "local_steps": 3}
