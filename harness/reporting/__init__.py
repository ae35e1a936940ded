"""Records on disk, and everything made from them. Never imports torch."""
