"""What is known of the classes of packages that have no arrays of their own."""
