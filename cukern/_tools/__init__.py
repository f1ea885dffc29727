"""Tools that report on calls and on the installation."""
