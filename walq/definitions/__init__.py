"""What a task is, with no client: its function, its arguments, and where its jobs go."""
