"""The DAG, and the ways to compile, run and schedule it."""
