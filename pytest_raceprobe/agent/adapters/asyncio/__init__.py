"""Makes each asyncio task an actor, and what it awaits arrive late."""
