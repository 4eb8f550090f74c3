"""`--record-traffic`: keeps a bounded sample of the finished requests."""
