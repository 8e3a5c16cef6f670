"""The parts of the Node Resource Interface, and of ttrpc beneath it, that the plugin uses."""
