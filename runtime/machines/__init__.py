"""State machines: runs whose place is a named state and whose memory is one document."""
