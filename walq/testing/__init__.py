"""Help for testing programs that use walq, and storages that walq can use."""
