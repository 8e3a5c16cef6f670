"""corelet gives the pods of a Linux node their CPUs, and makes the kernel agree."""

__version__ = "0.1.0"
