"""Long runs of the real daemon. Each module is a command, and has a short run among the tests."""
