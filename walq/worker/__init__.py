"""Running jobs and keeping house: the same code inside an application and under the supervisor."""
