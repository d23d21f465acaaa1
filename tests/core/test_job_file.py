import tomllib

import pytest
from stations import make_stations

import skerry
from skerry.config.training import TrainingSettings


@pytest.mark.parametrize(("model", "overrides"), [("mlp", {}), ("dlinear", {"optimizer": "sgd"})])
def test_a_networks_job_file_states_its_defaults_and_gives_the_same_result(
    model, overrides, tmp_path
):
    data, job = make_stations(hours=300), {"target": "temp", "horizon": "2h", "lookback": "24h"}
    first = skerry.run(data, **job, **overrides, model=model, rounds=2, finetune=0, out=tmp_path)
    text = (tmp_path / "job.toml").read_text()
    saved_settings = tomllib.loads(text)
    assert (saved_settings["lr"], saved_settings["batch_size"]) == (
        0.01 if overrides else 0.002,
        64,
    )
    assert "# local_steps = " in text and "local_steps" not in saved_settings
    assert skerry.run(data, skerry.Job.of(**saved_settings)).scores.equals(first.scores)


def test_select_group_keeps_only_its_settings_and_which_were_set():
    job = skerry.Job.of(target="temp", lr=0.1, seed=0, private="head.*")
    training = job.select_group(TrainingSettings)
    assert training == TrainingSettings.of(lr=0.1, seed=0, private="head.*")
    assert training.model_fields_set == {"lr", "seed", "private"}
    assert training.private is job.private and not hasattr(training, "target")
    assert training.replace(rounds=3).lr == 0.1
