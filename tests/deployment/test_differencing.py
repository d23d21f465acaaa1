"""No pair of jobs that a standing approval covers has sums that differ at too few owners."""

from collections import Counter
from datetime import timedelta
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pytest
from deployment.calendars import START_DATE, WEEKDAYS, make_farm
from hypothesis import example, given, settings
from hypothesis import strategies as st

from skerry.config import Job
from skerry.federation import InProcessFederation
from skerry.hub import differencing
from skerry.node import approvals
from skerry.node.exposure_log import ExposureLog
from skerry.pipeline import job_resolution
from skerry.protocol.jobs import serialize_job
from skerry.protocol.messages import JobProposal, compute_digest
from skerry.tasks import create_task

REGRESS = {"task": "regress", "target": "growth", "model": "linear"}
FORECAST = {"target": "growth", "model": "linear", "horizon": "1w", "lookback": "4w"}


class Consortium:
    """The nodes' review and exposure logs and the hub's comparison, without a network."""

    def __init__(self, directory):
        self.directory, self.run_count = Path(directory), 0

    def submit(self, frames, **job_settings):
        """Return the split dates if `--accept builtin` covers the job, and otherwise None."""
        self.run_count += 1
        run, job = f"{self.run_count:012x}", Job.of(**job_settings)
        tables = job_resolution.read_job_dataset(job, frames).tables
        job = job_resolution.resolve_job(
            job, {name: table.get_schema() for name, table in tables.items()}
        )
        owners = {name: compute_digest(name) for name in tables}
        proposal = JobProposal(
            author="analyst", job=serialize_job(job, defaults=True), owners=owners
        )
        federation = InProcessFederation(
            {
                name: job_resolution.create_owner_dataset(job, table)
                for name, table in tables.items()
            }
        )
        histories = []
        for name, owner in federation.members.items():
            node_directory = self.directory / name
            (node_directory / "runs").mkdir(parents=True, exist_ok=True)
            request = approvals.create_job_approval_request(
                node_directory, run, proposal, job, tables[name]
            )
            if request.concerns:
                return None
            request.record_decision(node_directory, True)
            owner.cache["exposures"] = ExposureLog(node_directory, run, proposal, job)
            histories.append(owner.cache["exposures"].build_history(False))
        if differencing.commit_split_if_safe(job, federation, histories):
            return None
        return create_task(job).splitter.get_split_dates(federation.run_once("split", dict))


def list_summed_cells(frames, job_settings, dates):
    """Return, by column, each owner's values before each split date and in all rows."""
    cells = {}
    for column in ["growth", *job_settings.get("inputs", ["feed", "temperature"])]:
        cells[column] = []
        for limit in (*(date.date() for date in dates), START_DATE + timedelta(days=9999)):
            by_owner = {}
            for name, frame in frames.items():
                for missing in job_settings.get("missing", ()):
                    frame = frame.with_columns(pl.col(pl.Float64).replace(missing, None))
                if "task" in job_settings:
                    frame = frame.drop_nulls(job_settings["target"])
                by_owner[name] = Counter(frame.filter(pl.col("date") < limit)[column].drop_nulls())
            cells[column].append(by_owner)
    return cells


def make_farms(calendars, added_weeks, gaps=()):
    frames = {}
    for index, (weekday, first_week, week_count) in enumerate(calendars):
        frame = make_farm(weekday, week_count + added_weeks[index], first_week)
        for owner_index, column, row in gaps:
            if owner_index == index:
                frame[row, column] = None
        frames[f"farm{index}"] = frame
    return frames


@st.composite
def job_pairs(draw):
    calendar = st.tuples(st.integers(0, 6), st.integers(0, 3), st.integers(97, 100))
    calendars = draw(st.lists(calendar, min_size=3, max_size=5))
    owner_count, pair = len(calendars), []
    gap = st.tuples(st.integers(0, 2), st.sampled_from(["feed", "growth"]), st.integers(0, 90))
    gaps = draw(st.lists(gap, max_size=2))
    one_value = make_farm(calendars[0][0], 1, 20)["growth"][0]
    for is_second in (False, True):
        added = st.lists(st.integers(0, 3), min_size=owner_count, max_size=owner_count)
        added_weeks = draw(st.just([0] * owner_count) | added) if is_second else [0] * owner_count
        job_settings = dict(draw(st.sampled_from([REGRESS, REGRESS, FORECAST])))
        for name, values in {
            "valid_from": st.integers(470, 490).map(lambda days: START_DATE + timedelta(days)),
            "test_from": st.integers(545, 570).map(lambda days: START_DATE + timedelta(days)),
            "inputs": st.sampled_from([["feed"], ["temperature"]]),
            "missing": st.just([one_value]),
        }.items():
            if draw(st.integers(0, 7 if name == "missing" else 1)) == 1:
                job_settings[name] = draw(values)
        pair.append((make_farms(calendars, added_weeks, gaps), job_settings))
    return pair


def make_staggered_farms(added_weeks=(0, 0, 0)):
    return make_farms([(weekday, 0, 100) for weekday in WEEKDAYS.values()], added_weeks)


def test_no_covered_pair_of_jobs_differs_at_fewer_than_three_owners():
    case_counts = Counter()
    farms = make_staggered_farms()

    @settings(max_examples=60)
    @given(job_pairs())
    @example(
        [(farms, REGRESS | {"valid_from": START_DATE + timedelta(days)}) for days in (490, 491)]
    )
    def check_pair(pair):
        with TemporaryDirectory() as directory:
            consortium = Consortium(directory)
            dates = [consortium.submit(frames, **job_settings) for frames, job_settings in pair]
        case_counts["covered" if all(dates) else "waiting"] += 1
        if not all(dates):
            return
        first, second = (
            list_summed_cells(*job, split_dates)
            for job, split_dates in zip(pair, dates, strict=True)
        )
        for column in first.keys() & second.keys():
            for one, other in product(first[column], second[column]):
                differing_count = sum(one[name] != other[name] for name in one)
                assert differing_count == 0 or differing_count >= 3

    check_pair()
    assert min(case_counts["covered"], case_counts["waiting"]) >= 10


@pytest.mark.parametrize("job_settings", [REGRESS, FORECAST])
def test_weekly_retraining_stays_unattended_and_its_dates_advance(job_settings, tmp_path):
    consortium = Consortium(tmp_path)
    dates = [consortium.submit(make_staggered_farms([n] * 3), **job_settings) for n in range(20)]
    assert all(dates)
    assert dates[-1][0] - dates[0][0] > timedelta(weeks=8)
    assert len(set(dates)) < len(dates)


def test_a_job_that_waited_does_not_make_its_repeat_covered(tmp_path):
    consortium, farms = Consortium(tmp_path), make_staggered_farms()
    assert consortium.submit(farms, **REGRESS, valid_from=START_DATE + timedelta(490))
    for _ in range(2):
        assert not consortium.submit(farms, **REGRESS, valid_from=START_DATE + timedelta(491))
    assert consortium.submit(farms, **REGRESS, valid_from=START_DATE + timedelta(497))


@pytest.mark.parametrize("job_settings", [REGRESS, FORECAST])
def test_a_late_owners_own_training_rows_are_compared(job_settings, tmp_path):
    farms = make_staggered_farms() | {"late": make_farm(5, 40, 60)}
    consortium = Consortium(tmp_path)
    dates = {"valid_from": START_DATE + timedelta(420), "test_from": START_DATE + timedelta(560)}
    assert consortium.submit(farms, **job_settings, **dates)
    # All owners' validation rows change, but only the late owner's training rows do.
    dates["test_from"] += timedelta(28)
    assert not consortium.submit(farms, **job_settings, **dates)


def test_a_split_that_holds_one_owners_rows_waits(tmp_path):
    dates = {"test_from": START_DATE + timedelta(697)}
    assert not Consortium(tmp_path).submit(make_staggered_farms(), **REGRESS, **dates)


@pytest.mark.parametrize("change", [{"missing": "123456"}, {"rename": {"feed": "food"}}])
def test_a_new_reader_option_waits_whether_or_not_it_changes_a_cell(change, tmp_path):
    consortium, farms = Consortium(tmp_path), make_staggered_farms()
    assert consortium.submit(farms, **REGRESS)
    assert not consortium.submit(farms, **REGRESS, **change)


def test_a_class_that_one_owner_has_waits(tmp_path):
    grade = pl.when(pl.col("growth") > 430).then(pl.lit("high")).otherwise(pl.lit("low"))
    farms = {name: farm.with_columns(grade=grade) for name, farm in make_staggered_farms().items()}
    job_settings = {"task": "classify", "target": "grade", "model": "linear"}
    assert Consortium(tmp_path / "common").submit(farms, **job_settings)
    farms["farm0"][5, "grade"] = "condemned"
    assert not Consortium(tmp_path / "rare").submit(farms, **job_settings)


def test_every_window_of_a_backtest_is_compared(tmp_path):
    """Only one farm has values in the second of three windows, which a single split hides."""
    frames = make_staggered_farms()
    outage = pl.col("date").is_between(START_DATE + timedelta(595), START_DATE + timedelta(665))
    frames |= {name: frames[name].remove(outage) for name in ("farm1", "farm2")}
    job_settings = FORECAST | {"test_from": START_DATE + timedelta(560)}
    assert Consortium(tmp_path / "single").submit(frames, **job_settings)
    assert not Consortium(tmp_path / "backtest").submit(frames, **job_settings, folds=3)
