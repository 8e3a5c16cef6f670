"""`corelet audit`: `evidence` gathers, `verdict` judges, and `command` shows. Nothing writes."""
