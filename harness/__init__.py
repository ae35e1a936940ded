"""A benchmark harness for class-incremental learning."""
