"""What is allowed: pure rules over requests, what tasks saw, and who held what when."""
