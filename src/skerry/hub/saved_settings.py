"""hub.toml: the settings of the last start, which are the defaults of the next."""

from pathlib import Path

import tomli_w

from skerry.config.documents import read_toml
from skerry.errors import SkerryError
from skerry.hub.engine import remove_password
from skerry.hub.server_config import HubSettings
from skerry.storage.serialization import write_file_atomically

SETTINGS_FILE, _FORMAT_VERSION = "hub.toml", 1
_PATH_SETTINGS = "certificate", "key", "authority"


def load_settings(directory: Path, overrides: HubSettings) -> HubSettings:
    """Return the saved settings, with those that are set in `overrides` replacing them."""
    path = directory / SETTINGS_FILE
    try:
        values = read_toml(path) if path.exists() else {}
        if values.pop("format", _FORMAT_VERSION) != _FORMAT_VERSION:
            raise SkerryError("It is from a newer Skerry")
        saved = HubSettings.of(**values)
    except (OSError, ValueError, TypeError, RecursionError, SkerryError) as error:
        raise SkerryError(
            f"Cannot use {path}: {str(error).rstrip('.')}. "
            "Correct it, or delete it and start the hub with all its flags."
        ) from None
    paths = {name: directory / value for name in _PATH_SETTINGS if (value := getattr(saved, name))}
    if "key" in paths and overrides.certificate:
        is_same_certificate = overrides.certificate.absolute() == paths["certificate"].absolute()
        if not is_same_certificate:
            saved = saved.replace(key=None)
            del paths["key"]
    return saved.replace(**paths | overrides.model_dump(exclude_unset=True, exclude_none=True))


def save_settings(directory: Path, settings: HubSettings) -> None:
    values = settings.model_dump(exclude_unset=True, exclude_none=True)
    if settings.database:
        values["database"] = remove_password(settings.database)
    for name in values.keys() & _PATH_SETTINGS:
        # Symbolic links stay, as a renewal repoints them. A relative path survives a move.
        path, base = values[name].absolute(), directory.absolute()
        values[name] = str(path.relative_to(base) if path.is_relative_to(base) else path)
    text = tomli_w.dumps({"format": _FORMAT_VERSION, **values})
    write_file_atomically(directory / SETTINGS_FILE, text.encode(), 0o600)
