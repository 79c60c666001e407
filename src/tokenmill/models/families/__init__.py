"""One short file a family. Each says only how it differs from the one that it extends."""
