"""`m2m plot`: read run folders, put them side by side, and draw them."""
