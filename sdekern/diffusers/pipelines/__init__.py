"""Plans in pipelines: fitting them, and running them in a scheduler's place."""
