"""Has the installed vLLM build a model on the meta device, for the planner. Needs no GPU."""
