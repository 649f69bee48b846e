"""Front end: from text and chat messages to the token indices of spans."""
