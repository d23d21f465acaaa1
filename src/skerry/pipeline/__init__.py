"""Running a job, from data to a saved run."""
