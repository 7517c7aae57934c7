"""The SQLite backend: one file in WAL mode, shared by any number of processes on one machine."""
