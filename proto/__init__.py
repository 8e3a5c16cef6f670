"""Protocol definitions, the code generated from them, and the Python client."""
