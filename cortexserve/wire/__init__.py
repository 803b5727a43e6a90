"""What the client and the service share: frames, answers and limits."""
