"""What lies above operators: modules and steps."""
