"""`corelet doctor`: `facts` gathers, `checks` judges, and `command` shows. Nothing writes."""
