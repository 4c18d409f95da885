"""What goes into a captured call, and what comes out of it."""
