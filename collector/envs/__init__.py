"""One env behind one calling convention. Nothing here imports torch."""
