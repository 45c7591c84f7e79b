"""What a verification found, and the files that tell of it. Imports no torch."""
