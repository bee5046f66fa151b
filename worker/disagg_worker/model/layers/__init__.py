"""The layers that families share. Each loads its rank's part of the weights, and runs on any back end."""
