"""The keeper: leases, dead workers, due jobs, schedules and retention."""
