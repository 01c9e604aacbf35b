"""All the runs of a process."""
