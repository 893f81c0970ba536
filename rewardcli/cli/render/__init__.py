"""What the commands show: the output object, the progress bar, reports and charts."""
