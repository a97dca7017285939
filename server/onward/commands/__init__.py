"""The subcommands of `onward`. Heavy imports wait until one of them runs."""
