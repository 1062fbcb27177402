"""From features to bins, and the data sets that training reads."""
