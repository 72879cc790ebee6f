"""What a table's label cells mean."""
