"""Robot simulators as tensor environments. Each module imports its library when it is used."""
