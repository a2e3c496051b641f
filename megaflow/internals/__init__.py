"""The private names of other libraries that megaflow uses, in one module a library. Recheck one when its pin moves."""
