"""Taking structures apart and putting them together. Nothing here knows a device."""
