"""What identifies a run, and the work that equal runs share."""
