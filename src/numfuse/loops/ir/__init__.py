"""The loop IR: a program as steps over slots and scalars."""
