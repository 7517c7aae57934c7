"""The process tree behind `walq-supervise`."""
