"""A profile as one HTML page. Only this folder needs the `report` extra."""
