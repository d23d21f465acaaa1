"""What hub, nodes and other members share: messages, profiles and the client."""
