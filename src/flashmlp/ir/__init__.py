"""The intermediate representation: the tape that layers record on, and the operations of a plan."""
