"""What only pytest can say or do when an item's trials run in copies, or must stay in place."""
