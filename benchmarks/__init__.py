"""Measurements for docs/performance.md. `make bench` runs them; `ONLY="a b"` chooses some."""
