"""Suites: grids of runs that are described in a TOML file."""
