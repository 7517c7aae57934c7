"""Storage for SQL databases, written once. A backend supplies a `Database` and its migrations."""
