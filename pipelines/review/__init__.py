"""What is worth a second look in the labelling tool."""
