"""Bytes by offset: from a local file, out of gzip, or through a pipe. Every read of data happens here."""
