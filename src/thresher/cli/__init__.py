"""The `thresher` command. A command imports torch only once its arguments are checked."""
