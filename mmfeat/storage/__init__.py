"""Bytes by offset, with no cursor: mapped, read on demand, inflated, or arriving through a pipe."""
