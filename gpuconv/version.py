"""The release. The build reads it here, so that a bare checkout knows it too."""

__version__ = "0.1.0"
