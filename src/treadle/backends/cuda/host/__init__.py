"""What happens on the host while a program runs."""
