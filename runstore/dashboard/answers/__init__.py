"""What the routes answer, in a module for each part of the page."""
