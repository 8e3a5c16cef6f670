"""The parts of the Container Runtime Interface that the proxy reads."""
