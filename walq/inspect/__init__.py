"""Why a job waits, the queue's health, and run statistics: shared by the commands, the dashboard and the metrics."""
