"""Expert episodes on disk: our own format, upstream's two, and Minari datasets."""
