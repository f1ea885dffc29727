"""Arrays of 8 and 4 bits with scales, and the conversions to and from them."""
