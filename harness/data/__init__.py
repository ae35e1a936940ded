"""From files to batches: sources, the decoded store, and augmentation."""
