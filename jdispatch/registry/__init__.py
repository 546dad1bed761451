"""What is registered for each operator, and which kernel a call gets. Binds no primitive."""
