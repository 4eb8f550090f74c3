"""The ops that models are written against (`ops`), and the backends that implement them."""
