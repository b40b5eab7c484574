"""From a graph to the loop IR: fusion, memory and control flow, for any target."""
