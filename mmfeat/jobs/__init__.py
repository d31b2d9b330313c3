"""Work on whole corpora: one function a file or shard and a merge, on any `concurrent.futures.Executor`."""
