"""What start.py runs. Not part of the installed package."""
