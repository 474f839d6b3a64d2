"""Playing a desktop game through its pixels and the keyboard."""
