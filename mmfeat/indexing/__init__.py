"""The table of records: building it, keeping it in a sidecar, and following a list's lines to their files."""
