"""Types for settings that are not validated yet."""

from collections.abc import Mapping

type SettingValues = Mapping[str, object]
"""Values by setting name, as `Settings.replace` takes them."""
