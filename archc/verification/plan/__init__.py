"""What a verification feeds: its cases, their made-up states, and the budget of the quick check."""
