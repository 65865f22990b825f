"""One driver for each array library. Importing a driver does not import its library."""
