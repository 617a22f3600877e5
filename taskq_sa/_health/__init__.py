"""Reading the queue's condition from its database, for gauges and for the doctor. Nothing here writes."""
