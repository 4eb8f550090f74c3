"""`specserve deploy`: replicas on Ray Serve behind one address, and rollouts between variants."""
