"""Writes the measured tables and plots of docs/ from the JSON in benchmarks/results/."""
