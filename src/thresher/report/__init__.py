"""Charts, and the HTML page that holds them."""
