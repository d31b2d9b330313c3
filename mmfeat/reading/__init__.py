"""From a key to its record to an array: slices, batches, subsets and joins."""
