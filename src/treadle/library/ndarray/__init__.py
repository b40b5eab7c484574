"""What an array itself answers: attributes, subscripts, operators and dtypes."""
