"""`--calibrate`: rounding matrices to 4 bits so that they lose the least on the inputs that a text gives them."""
