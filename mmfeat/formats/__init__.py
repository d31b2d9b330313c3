"""One module or small package for each format. `table.py` lists them, and is loaded only to scan or write."""
