"""`corelet top`: `measure` samples the node, `view` draws a frame, and `command` runs them."""
