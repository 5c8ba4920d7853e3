"""The fit of a raw table. fit.py lists its steps; each other module implements one."""
