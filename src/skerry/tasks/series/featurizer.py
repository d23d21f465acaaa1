"""The base class of the series tasks' featurizers."""

from abc import abstractmethod

from skerry.datasets.base import Featurizer
from skerry.datasets.time_splits import TimeSplit
from skerry.federation import Federation
from skerry.tasks import unit_checks
from skerry.tasks.series import spike_counts
from skerry.tasks.series.records import SeriesPreprocessor, SeriesStatistics
from skerry.tasks.series.spec import SeriesSpec


class SeriesFeaturizer[S: SeriesSpec, P: SeriesPreprocessor](
    Featurizer[TimeSplit, SeriesStatistics, P]
):
    def __init__(self, spec: S) -> None:
        self.spec = spec

    def compute_statistics(self, federation: Federation, split: TimeSplit) -> SeriesStatistics:
        job, notes = self.spec.job, split.notes
        if not job.privacy:
            self.validate_split_lengths(federation, split)
            if not job.same_units and len(federation.owners) > 1:
                unit_checks.validate_units(federation, split)
            notes += spike_counts.summarize_spikes(federation, self.spec)
        return SeriesStatistics(split=split, notes=notes)

    @abstractmethod
    def validate_split_lengths(self, federation: Federation, split: TimeSplit) -> None:
        """Raise SkerryError if the training or test period of `split` is too short."""
