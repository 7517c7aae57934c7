"""A worker: claiming jobs, running them and recording their outcomes."""
