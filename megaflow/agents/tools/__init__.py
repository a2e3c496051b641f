"""The built-in tool loop, and the tools that it calls."""
