"""What the compiler did to a function, and where its time goes."""
