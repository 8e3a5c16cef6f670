"""Talking to systemd: D-Bus and sd_notify. Knows nothing of pods."""
