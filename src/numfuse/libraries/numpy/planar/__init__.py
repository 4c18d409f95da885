"""Arrays of records, of dates and with masks, which are models: see `frontend.values.planes`."""
