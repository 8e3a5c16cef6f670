"""The corelet.v1 API."""
