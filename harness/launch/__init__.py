"""Doing jobs: one run, a grid, local processes, Ray and Slurm."""
