"""Sources of draft tokens. Each `Drafter` in this folder is found and offered the means."""
