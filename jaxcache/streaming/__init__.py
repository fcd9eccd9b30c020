"""Running a function on arguments in any tier: the plan, and what carries it out."""
