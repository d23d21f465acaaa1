"""Every sh, python and toml block of the manual runs, in its page's order, on synthetic files.

A block whose first line is `# NAME.py` or `# NAME.toml` is saved as that file. Any other toml
block is a job, which runs on `stations/` unless it names its data. Training is shortened, and
GPT-2 is a tiny one.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from docs.reader import DocumentationRunner, iter_code_blocks
from language.backbones import write_tiny_backbone
from sandbox.conftest import require_programs
from stations import make_stations

import skerry
from docs import samples, settings_page
from skerry.config import Job
from skerry.config.language import BACKBONES_ENV_VAR, DEFAULT_BACKBONE
from skerry.config.model_registry import MODELS, ModelSpec
from skerry.models.trees import BoostedTreesEstimator

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

# Their flags are still checked, by the command line's parser or against the script's source.
SKIP_REASONS_BY_PATTERN = {
    r"^(pip|sudo apt) install": "it needs the network, and changes the machine",
    r"^(\w+=1 )?(make|pytest|\.ci/run)\b": "it is what runs this test",
    r"^python (benchmarks|examples)/": "it takes minutes",
    r"\.\./shared/": "it needs the real data sets",
    r"--cluster|SLURMCluster": "it needs a cluster; tests/scale starts one",
    r"^skerry (cancel|resume) ": "it needs a run that is stuck; tests/deployment makes them",
}

_HUB = """```sh
skerry hub hub/
skerry invite north --hub hub/  # each owner
skerry node node/ --invite INVITE --data stations/  # each owner
```
"""
_JOB = """```toml
# job.toml
target = "PM2.5"
horizon = "24h"
model = "linear"
```
"""
_SERVING = """```sh
skerry run job.toml stations/ --out runs/pm25
skerry invite "City of Bergen" --role outsider --hub DIR
skerry login bergen/ --invite INVITE
skerry invite analyst --role analyst --hub DIR
skerry login profile/ --invite INVITE
skerry submit job.toml --hub profile/
skerry submit job.toml --hub profile/
```
```toml
# entry.toml
model = "linear"
```
```python
own_history, own_recent_weeks = north[:700], north[700:]
```
"""
# Setup that a page assumes but does not show.
PAGE_PREREQUISITES = {
    "README": _JOB,
    "deploying": _JOB,
    "hub-pages": "```sh\nskerry hub hub/\n```\n",
    "own-models": _HUB,
    "reference-job": _HUB,
    "serving": _JOB + _HUB + _SERVING,
}


def should_skip(code):
    """Return whether `code` is skipped. For a skipped script, assert that its flags exist."""
    if not any(re.search(pattern, code) for pattern in SKIP_REASONS_BY_PATTERN):
        return False
    if re.match(r"python|pytest", code):
        arguments = shlex.split(code)
        script = ROOT / next(word for word in arguments if "/" in word)
        assert script.exists(), code
        for flag in (w for w in arguments if w.startswith("--") and arguments[0] == "python"):
            assert flag.partition("=")[0] in script.read_text(), f"No {flag} in {script}"
    return True


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    samples.write_sample_files(directory := tmp_path_factory.mktemp("samples"))
    shutil.copytree(ROOT / "examples", directory / "examples")
    write_tiny_backbone(directory / "backbones" / DEFAULT_BACKBONE)
    return directory


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    apply_defaults, initialize_trees = Job.apply_defaults, BoostedTreesEstimator.__init__

    def apply_short_defaults(job, defaults):
        job = apply_defaults(job, defaults)
        limits = {"rounds": 2, "local_steps": 2, "finetune": 1} if not job.privacy else {}
        return job.replace(
            **{k: min(getattr(job, k), n) for k, n in limits.items() if getattr(job, k)}
        )

    monkeypatch.setattr(Job, "apply_defaults", apply_short_defaults)
    monkeypatch.setattr(
        BoostedTreesEstimator,
        "__init__",
        lambda estimator, job, schema: initialize_trees(estimator, job.replace(trees=2), schema),
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, sample_directory, tmp_path, monkeypatch, capsys):
    text = page.read_text()
    if page.stem in ("own-models", "sandbox"):
        require_programs("bwrap", "gcc", "umoci")
    if "\ncurl " in text:
        require_programs("curl")
    monkeypatch.chdir(shutil.copytree(sample_directory, tmp_path / "page"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(BACKBONES_ENV_VAR, str(sample_directory / "backbones"))
    with DocumentationRunner(capsys, should_skip) as runner:
        runner.run_page(PAGE_PREREQUISITES.get(page.stem, "") + text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


def test_the_settings_page_is_up_to_date():
    advice = "Run: python tests/docs/settings_page.py"
    assert settings_page.PAGE_PATH.read_text() == settings_page.render_settings_page(), advice


@pytest.mark.parametrize("task", [{"horizon": 6}, {"task": "impute"}])
def test_the_contributing_example_model_runs_once_registered(task, tmp_path, monkeypatch):
    ((_, code),) = (b for b in iter_code_blocks(PAGES[1].read_text()) if b[0] == "python")
    (tmp_path / "nlinear.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(MODELS, "nlinear", ModelSpec("nlinear:NLinear", "torch", "windows"))
    run = skerry.run(make_stations(hours=600), target="temp", model="nlinear", **task)
    assert run.predict(make_stations(1)).height
