"""The offset table, its sidecar, and its freshness."""
