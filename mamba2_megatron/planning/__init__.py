"""`m2m plan`: `search` compares layouts by their estimates, and `report` puts it in words."""
