"""One module for each product. Each does the same jobs, one job in one fresh process."""
