"""What is stored about a run or a study. Never imports torch."""
