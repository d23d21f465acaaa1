"""Settings that say which columns, categories and scores owners share."""

from pydantic import PositiveInt

from skerry.config.settings import Names, Settings

ALL_OTHER_COLUMNS = "*"


class DisclosureSettings(Settings):
    min_owners: PositiveInt = 3
    """Share a column, category or mean score only if this many owners have values for it, or all
    owners if there are fewer. On a hub, the highest value in the nodes' policies applies."""

    personal_inputs: Names = ()
    """Inputs that only an owner's own models use; * is every other column. Inputs that fewer than
    min_owners owners have are moved here."""

    excluded_targets: Names = ()
    """Targets that are neither predicted nor used as inputs. Targets that fewer than min_owners
    owners have are moved here."""

    def get_owner_threshold(self, owner_count: int) -> int:
        """Return how many of `owner_count` owners must contribute to a shared value."""
        return min(self.min_owners, owner_count)
