"""From a graph to a loop program: fusion, then bufferisation."""
