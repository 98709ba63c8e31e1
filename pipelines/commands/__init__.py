"""What the commands of `pcb` do. Each is imported only when it runs."""
