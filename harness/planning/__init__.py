"""Options, to checked plans, to jobs."""
