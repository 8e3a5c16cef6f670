"""The test node: a Debian guest under QEMU, in which tests/node runs. See docs/testing.md."""
