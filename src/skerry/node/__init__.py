"""An owner's process, which makes only outbound connections to a hub."""
