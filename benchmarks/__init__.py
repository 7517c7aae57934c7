"""walq beside its peers, through their public APIs and real worker commands. Run `python -m benchmarks --help`."""
