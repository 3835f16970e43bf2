"""What the methods return, with its tables and exports."""
