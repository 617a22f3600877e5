"""Python values to and from the JSON that PostgreSQL stores."""
