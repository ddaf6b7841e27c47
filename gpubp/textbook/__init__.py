"""The textbook API: functions for learning and checking backpropagation, on any array library."""
