"""Other engines: what they run, how they are started, and measuring in them."""
