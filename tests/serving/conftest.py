import pytest
from serving.hubs import start_hub_with_owners


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with start_hub_with_owners(tmp_path_factory.mktemp("hub")) as rig:
        rig.first_run = rig.train_model(name="level", author="analyst")
        yield rig
