"""How the threads of a GPU share each kind of step."""
