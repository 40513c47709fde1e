"""All that reads the stored data of an older release, and nothing else."""
