"""Lower a plan to programs: lists of kernel calls, one for each worker."""
