"""What a handler sees: the current job, hooks and logs."""
