"""Writing records so that a file appears whole or not at all."""
