"""Slow storage, simulated on this machine: a mount like NFS, and S3 at a distance."""
