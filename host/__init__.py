"""Reading and tuning the machine."""
