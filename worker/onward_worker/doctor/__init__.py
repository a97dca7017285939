"""`onward doctor`: checks and times each operation's kernel on this device."""
