"""The network. The equations are in layers, embeddings, blocks and network, best read in that order."""
