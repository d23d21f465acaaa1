"""Match the files and labels of NWP archives and station lists to the observations' sites."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import polars as pl

from skerry.data import names, site_detection
from skerry.data.table import SITE_COLUMN, RawTable, SourceEntry, sample_column

type SiteKey = tuple[str, str]
"""An owner and one of its sites."""

LATITUDE_PATTERN = (
    r"(?:\w+ )?(?:lat|latitude|latitud|breite|geo ?breite|breddegrad)(?: deg\w*| dd)?"
)
LONGITUDE_PATTERN = (
    r"(?:\w+ )?(?:lon|long|lng|longitude|longitud|la?e?nge|geo ?laenge|lengdegrad)(?: deg\w*| dd)?"
)
POSITION_PATTERN = rf"{LATITUDE_PATTERN}|{LONGITUDE_PATTERN}|elevation(?: m)?|altitude(?: m)?"


def compute_site_key(label: str) -> str:
    """Return a key that is equal for spellings such as Zone_01, 'zone 1' and zone01."""
    parts = re.findall(r"\d+|\D+", " ".join(names.tokenize_name(label)))
    words = (part.lstrip("0") or "0" if part.isdigit() else part.replace(" ", "") for part in parts)
    return " ".join(filter(None, words)) or label


class SiteIndex:
    """Every owner's sites, by the names under which another file may refer to them."""

    def __init__(
        self, sites_by_owner: Mapping[str, Sequence[str]], other_names: Collection[str] = ()
    ) -> None:
        """`other_names` are of a model's other owners, whose files must match none of these sites."""
        self._other_keys = set(map(compute_site_key, other_names))
        self.sites_by_owner = sites_by_owner
        self.sites = [(owner, site) for owner, sites in sites_by_owner.items() for site in sites]
        self._sites_by_key: dict[str, list[SiteKey]] = defaultdict(list)
        self._owners_by_key = {compute_site_key(owner): owner for owner in sites_by_owner}
        for owner, site in self.sites:
            # A site in a subdirectory is also known by its file's name.
            for key in {compute_site_key(site), compute_site_key(site.rpartition("/")[2])}:
                self._sites_by_key[key].append((owner, site))

    @property
    def keys(self) -> set[str]:
        return {*self._sites_by_key, *self._owners_by_key}

    def find_owner(self, entry: SourceEntry) -> str | None:
        """Return the owner that the caller or a directory of `entry` names."""
        labels = [entry.owner or "", *entry.subdirectory.split("/")]
        owners = (self._owners_by_key.get(compute_site_key(label)) for label in labels)
        return next(filter(None, owners), None)

    def match_label(self, label: str, owner: str | None = None) -> list[SiteKey]:
        """Return the sites named `label`, or else all sites of the owner with that name."""
        key = compute_site_key(label)
        sites = [site for site in self._sites_by_key.get(key, ()) if owner in (None, site[0])]
        if not sites and (named := self._owners_by_key.get(key)) and owner in (None, named):
            return [(named, site) for site in self.sites_by_owner[named]]
        return [site for site in sites if site[1] == label] or sites

    def match_file(self, entry: SourceEntry) -> tuple[list[SiteKey], str]:
        """Return the sites that the path of `entry` names, and the rest of that path."""
        owner = self.find_owner(entry)
        directories = [entry.owner or "", *entry.subdirectory.split("/")]
        parts = [entry.stem, *filter(None, directories[::-1])]
        for index, part in enumerate(parts):
            words = names.tokenize_name(part)[:16]
            for length in range(len(words), 0, -1):
                for start in range(len(words) - length + 1):
                    label = part if length == len(words) else " ".join(words[start:][:length])
                    # A month or an hour in a file's name is not a numbered site.
                    is_date_part = label.isdigit() and len(label) < 3 and start
                    if is_date_part and words[start - 1].isdigit():
                        continue
                    if sites := self.match_label(label, owner):
                        rest = [*words[:start], *words[start + length :], *parts[:index]]
                        return sites, " ".join([*rest, *parts[index + 1 :]])
        return [], " ".join(parts)

    def is_other_owner(self, stem: str) -> bool:
        return compute_site_key(stem) in self._other_keys

    def describe_sites(self) -> list[str]:
        return list(dict.fromkeys(site for _, site in self.sites))


def find_site_column(raw_table: RawTable, site_keys: Collection[str]) -> str | None:
    """Return the column of `raw_table` that names sites, preferring one with `site_keys` in it.

    If the `site` setting names several columns, add SITE_COLUMN with their joined labels.
    """
    frame, options = raw_table.frame, raw_table.options
    columns = raw_table.list_data_columns()
    raw_table.sites = names.find_existing_columns(filter(None, [options.site]), columns)
    if raw_table.sites[1:]:
        labels = [site_detection.normalize_labels(frame[name]) for name in raw_table.sites]
        joined = pl.concat_str(labels, separator=" / ", ignore_nulls=True)
        raw_table.frame = frame.with_columns(joined.alias(SITE_COLUMN))
        return SITE_COLUMN
    if raw_table.sites:
        return raw_table.sites[0]
    named = [name for name in columns if site_detection.is_site_identifier_name(name)]
    labelled = [name for name in columns if site_detection.is_label_column(name, options)]

    def count_matches(name: str) -> int:
        cells = sample_column(frame[name], 2000)
        if name not in (*named, *labelled) and (
            cells.dtype != pl.String or not cells.str.contains(r"\p{L}").any()
        ):
            return 0
        labels = site_detection.normalize_labels(cells.unique()).drop_nulls()
        return sum(compute_site_key(label) in site_keys for label in labels)

    counts = {name: count_matches(name) for name in dict.fromkeys([*labelled, *named, *columns])}
    raw_table.sites = [*labelled, *named]  # None of these is a variable or an attribute.
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    return next((name for name in labelled if not site_detection.is_measurement(frame[name])), None)
